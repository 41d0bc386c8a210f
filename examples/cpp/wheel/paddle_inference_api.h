// Paddle's wheel exports the C++ predictor, but ships no header for it. This declares the few members that
// our programs call, under the names that Paddle Inference gives them. Without the real members, what a
// handle or a clone owns is never freed, so a real server uses the real header.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace paddle {

class AnalysisConfig {
 public:
  AnalysisConfig(const std::string& model, const std::string& parameters);
  ~AnalysisConfig();

  void DisableGlogInfo();
  void EnableNewIR(bool on = true);

 private:
  std::max_align_t members_[1024];  // Paddle's constructor fills a part of this.
};

}  // namespace paddle

namespace paddle_infer {

using Config = paddle::AnalysisConfig;

enum DataType { FLOAT32, INT64, INT32, UINT8, INT8, FLOAT16, BOOL, FLOAT64, BFLOAT16 };

class Tensor {
 public:
  DataType type() const;
  std::vector<int> shape() const;
  void Reshape(const std::vector<int>& sizes);
  template <class Element>
  void CopyFromCpu(const Element* from);
  template <class Element>
  void CopyToCpu(Element* to) const;
};

class Predictor {
 public:
  bool Run();
  std::unique_ptr<Predictor> Clone(void* stream = nullptr);
  std::vector<std::string> GetInputNames();
  std::vector<std::string> GetOutputNames();
  std::unique_ptr<Tensor> GetInputHandle(const std::string& name);
  std::unique_ptr<Tensor> GetOutputHandle(const std::string& name);
};

std::shared_ptr<Predictor> CreatePredictor(const Config& config);

}  // namespace paddle_infer
