// A C++ server with no interpreter, which takes requests on its standard input: see cpp_server.py.
#include <paddle_inference_api.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <future>
#include <iostream>
#include <numeric>
#include <sstream>

namespace {

using paddle_infer::DataType;
using paddle_infer::Predictor;

// On the wire: a line with the type, the rank and the sizes, and then the bytes.
struct Array {
  int type = 0;
  std::vector<int> shape;
  std::vector<char> bytes;

  template <class Visit>
  void with_data(Visit visit) {
    const auto as = [&](auto element) {
      bytes.resize(std::accumulate(shape.begin(), shape.end(), sizeof(element), std::multiplies<>()));
      visit(reinterpret_cast<decltype(element)*>(bytes.data()));
    };
    switch (type) {
      case DataType::FLOAT32:
        return as(float());
      case DataType::INT64:
        return as(int64_t());
      case DataType::INT32:
        return as(int32_t());
      case DataType::FLOAT64:
        return as(double());
      default:
        throw std::invalid_argument("a tensor of type " + std::to_string(type));
    }
  }
};

std::vector<Array> read_arrays(int count) {
  std::vector<Array> arrays(count);
  for (Array& array : arrays) {
    int rank = 0;
    std::cin >> array.type >> rank;
    array.shape.resize(rank);
    for (int& size : array.shape) std::cin >> size;
    std::cin.ignore();
    array.with_data([&](auto*) { std::cin.read(array.bytes.data(), array.bytes.size()); });
  }
  return arrays;
}

// Returns the median of the runs' seconds.
double predict(Predictor& predictor, std::vector<Array>& inputs, std::vector<Array>& outputs, int repeats) {
  const auto input_names = predictor.GetInputNames(), output_names = predictor.GetOutputNames();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto handle = predictor.GetInputHandle(input_names.at(i));
    handle->Reshape(inputs[i].shape);
    inputs[i].with_data([&](const auto* data) { handle->CopyFromCpu(data); });
  }
  std::vector<double> seconds;
  for (int i = 0; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    if (!predictor.Run()) throw std::runtime_error("Run returned false");
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  outputs.resize(output_names.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto handle = predictor.GetOutputHandle(output_names[i]);
    outputs[i].type = handle->type();
    outputs[i].shape = handle->shape();
    outputs[i].with_data([&](auto* data) {
      if (!outputs[i].bytes.empty()) handle->CopyToCpu(data);
    });
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[repeats / 2];
}

// A line with the number of arrays and the seconds that a run took, and then the arrays; or -1 and an error.
std::string answer(Predictor& predictor, std::vector<Array> inputs, int repeats) {
  std::ostringstream out;
  try {
    std::vector<Array> outputs;
    const double seconds = predict(predictor, inputs, outputs, repeats);
    out << outputs.size() << ' ' << seconds << '\n';
    for (const Array& array : outputs) {
      out << array.type;
      for (int size : array.shape) out << ' ' << size;
      out.put('\n').write(array.bytes.data(), array.bytes.size());
    }
  } catch (const std::exception& error) {
    out << "-1 " << std::string(error.what()).size() << '\n' << error.what();
  }
  return out.str();
}

}  // namespace

int main(int, char** arguments) {
  const std::string model = arguments[1];
  paddle_infer::Config config(model + ".json", model + ".pdiparams");
  config.EnableNewIR(true);
  config.DisableGlogInfo();
  std::vector<std::shared_ptr<Predictor>> predictors{paddle_infer::CreatePredictor(config)};
  std::cout << "ready" << std::endl;
  // The requests of one batch run at once, each in a clone of its own. The first stays on this thread.
  for (size_t requests, inputs, repeats; std::cin >> requests >> inputs >> repeats;) {
    while (predictors.size() < requests) predictors.push_back(predictors[0]->Clone());
    std::vector<std::vector<Array>> batch;
    while (batch.size() < requests) batch.push_back(read_arrays(inputs));
    std::vector<std::future<std::string>> answers;
    for (size_t i = 0; i < requests; ++i) {
      const auto when = i == 0 ? std::launch::deferred : std::launch::async;
      answers.push_back(std::async(when, answer, std::ref(*predictors[i]), std::move(batch[i]), repeats));
    }
    for (auto& each : answers) std::cout << each.get() << std::flush;
  }
}
