// Tells Python what Paddle holds for each of our ops, so that it can pass attributes by name.
#include "paddle/phi/api/ext/op_meta_info.h"

namespace {

std::string json_list(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "\"" : ", \"") + item + "\"";
  return "[" + text + "]";
}

std::string describe_ops() {
  using Info = paddle::OpMetaInfoHelper;
  std::string text;
  for (const auto& [name, op_and_gradients] : paddle::OpMetaInfoMap::Instance().GetMap()) {
    if (name.rfind("paddle_ext_", 0) != 0) continue;
    for (const paddle::OpMetaInfo& op : op_and_gradients) {
      text += (text.empty() ? "\"" : ", \"") + Info::GetOpName(op) + "\": {";
      text += "\"inputs\": " + json_list(Info::GetInputs(op));
      text += ", \"outputs\": " + json_list(Info::GetOutputs(op));
      text += ", \"attributes\": " + json_list(Info::GetAttrs(op)) + "}";
    }
  }
  return "{" + text + "}";
}

}  // namespace

extern "C" const char* paddle_ext_schemas() {
  static const std::string json = describe_ops();
  return json.c_str();
}
