// Runs the detector that detect_cars.py exports, and prints each car's x, y, heading and score.
#include <paddle_inference_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace {

// What an occupied cell says of the car that it may be on. The angle is twice the heading.
struct Vote {
  float score, x, y, cos, sin;
};

// Each point's x, y, and height above the ground.
std::vector<float> read_scan(const std::string& path, int columns, float sensor_height) {
  if (columns < 3) throw std::invalid_argument("a point needs at least 3 columns");
  const size_t bytes = std::filesystem::file_size(path);
  if (bytes == 0 || bytes % (columns * sizeof(float)) != 0)
    throw std::invalid_argument(path + " is empty, truncated, or has another number of columns");
  std::vector<float> stored(bytes / sizeof(float)), points;
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(stored.data()), bytes))
    throw std::runtime_error("cannot read " + path);
  for (size_t at = 0; at < stored.size(); at += columns)
    points.insert(points.end(), {stored[at], stored[at + 1], stored[at + 2] + sensor_height});
  return points;
}

std::vector<Vote> run(const std::string& model, const std::vector<float>& points) {
  for (const char* suffix : {".json", ".pdiparams"}) {
    if (!std::filesystem::exists(model + suffix))
      throw std::invalid_argument("there is no " + model + suffix);
  }
  paddle_infer::Config config(model + ".json", model + ".pdiparams");
  config.EnableNewIR(true);  // Without this, Paddle does not find custom ops.
  config.DisableGlogInfo();
  const auto predictor = paddle_infer::CreatePredictor(config);

  const auto input = predictor->GetInputHandle(predictor->GetInputNames()[0]);
  input->Reshape({int(points.size() / 3), 3});
  input->CopyFromCpu(points.data());
  predictor->Run();
  const auto output = predictor->GetOutputHandle(predictor->GetOutputNames()[0]);
  std::vector<Vote> votes(output->shape()[0]);
  if (!votes.empty()) output->CopyToCpu(&votes[0].score);
  return votes;
}

// Cells whose votes for a centre agree make one car.
void print_cars(std::vector<Vote> votes) {
  const auto drop = [&](auto rule) {
    votes.erase(std::remove_if(votes.begin(), votes.end(), rule), votes.end());
  };
  drop([](const Vote& vote) { return !(vote.score > 0.5); });
  std::stable_sort(votes.begin(), votes.end(),
                   [](const Vote& a, const Vote& b) { return a.score > b.score; });
  std::puts("x,y,heading,score");
  while (!votes.empty()) {
    const Vote best = votes[0];
    Vote sum{};
    int count = 0;
    drop([&](const Vote& vote) {
      if (std::hypot(vote.x - best.x, vote.y - best.y) >= 1.9) return false;
      sum = {sum.score + vote.score, sum.x + vote.x, sum.y + vote.y, sum.cos + vote.cos, sum.sin + vote.sin};
      ++count;
      return true;
    });
    if (sum.score > 3)
      std::printf("%.2f,%.2f,%.2f,%.2f\n", sum.x / count, sum.y / count, std::atan2(sum.sin, sum.cos) / 2,
                  sum.score / count);
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 5)
    throw std::invalid_argument("give MODEL SCAN.bin COLUMNS SENSOR_HEIGHT; KITTI's are 4 and 1.73");
  print_cars(run(arguments[1], read_scan(arguments[2], std::atoi(arguments[3]), std::atof(arguments[4]))));
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
