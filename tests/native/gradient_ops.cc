// Python cannot call a gradient op, so this registers each again as a plain op named *_backward.
#include "paddle/phi/api/ext/op_meta_info.h"

namespace {

std::vector<std::string> plain_names(const std::string& stem, const std::vector<std::string>& names) {
  std::vector<std::string> plain;
  for (const std::string& name : names) {
    const std::string numbered = stem + std::to_string(plain.size());
    const auto has = [&](const char* suffix) { return stem == "In" && name.find(suffix) != name.npos; };
    plain.push_back(has(paddle::kTensorVectorSuffix) ? paddle::Vec(numbered)
                    : has(paddle::kOptionalSuffix)   ? paddle::Optional(numbered)
                                                     : numbered);
  }
  return plain;
}

[[maybe_unused]] const bool registered = [] {
  using Info = paddle::OpMetaInfoHelper;
  const auto ops = paddle::OpMetaInfoMap::Instance().GetMap();  // A copy, since this adds to it.
  for (const auto& [name, op_and_gradients] : ops) {
    if (op_and_gradients.size() < 2) continue;
    const paddle::OpMetaInfo& gradient = op_and_gradients[1];
    paddle::OpMetaInfoBuilder(name + "_backward", 0)
        .Inputs(plain_names("In", Info::GetInputs(gradient)))
        .Outputs(plain_names("Out", Info::GetOutputs(gradient)))
        .Attrs(std::vector<std::string>(Info::GetAttrs(gradient)))
        .SetKernelFn(Info::GetKernelFn(gradient));
  }
  return true;
}();

}  // namespace
