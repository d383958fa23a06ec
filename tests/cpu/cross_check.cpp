// Runs the kernels on fixed inputs without Python, to compare a build for another processor with a tested
// one.
//
//     cross_check write FILE      # on the tested processor
//     cross_check compare FILE    # on the other; exits with 1 if a result differs
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "knn/knn.h"
#include "layers/layers.h"
#include "loss/contrastive.h"
#include "rows/rows.h"

namespace {

using Floats = std::vector<float>;
using Indices = std::vector<std::int64_t>;

// Odd sizes leave partial vectors and tiles.
constexpr int kRows = 261, kFeatures = 19, kThreadCount = 2;

std::FILE* file;
bool is_writing;
int result_count, failure_count;
std::mt19937 generator;

// Uniform in [-1, 1), and exact in float, so that every platform has the same inputs.
Floats make_random(int count) {
  Floats values(count);
  for (float& value : values) value = (int(generator() % 4096) - 2048) / 2048.f;
  return values;
}

Floats make_clusters() {
  Floats points = make_random(kRows * kFeatures), centers = make_random(8 * kFeatures);
  for (std::size_t i = 0; i < points.size(); ++i) points[i] += 4 * centers[i % centers.size()];
  return points;
}

template <class T>
void check_result(const std::string& name, const std::vector<T>& actual, double tolerance = 2e-5) {
  if (is_writing) return void(std::fwrite(actual.data(), sizeof(T), actual.size(), file));
  std::vector<T> expected(actual.size());
  std::fread(expected.data(), sizeof(T), expected.size(), file);
  double squared_error = 0, squared_norm = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    squared_error += std::pow(double(actual[i]) - expected[i], 2);
    squared_norm += std::pow(expected[i], 2);
  }
  const double error = std::sqrt(squared_error / squared_norm);  // NaN if the file ends early
  ++result_count;
  failure_count += !(error <= tolerance);
  std::printf("%-4s %.1e %s\n", error <= tolerance ? "ok" : "FAIL", error, name.c_str());
}

void check_loss() {
  const Floats query = make_clusters(), key = make_clusters(), weights = make_random(kRows);
  const InputMatrix queries{query.data(), kRows, kFeatures, false}, keys{key.data(), kRows, kFeatures, false};
  std::vector<std::uint8_t> mask(kRows);
  for (int row = 0; row < kRows; ++row) mask[row] = row % 9 > 0;
  Floats loss(kRows), temperature_grad(kRows), lse(kRows), query_grad(query.size()), key_grad(key.size());
  int strategy = 0;
  for (const std::string name : {"automatic", "streaming", "cached", "squaring", "partial_cache", "sparse"}) {
    const WalkSettings walk{0.1, false, 5, Strategy(strategy++)};
    const LossInputs inputs{queries, keys, {}, {}, 0.5, 0.5, walk, kThreadCount};
    current_loss_kernels().forward(inputs, mask.data(),
                                   {loss.data(), query_grad.data(), temperature_grad.data(), lse.data()});
    current_loss_kernels().compute_key_grads(inputs, mask.data(), weights.data(), lse.data(), key_grad.data(),
                                             nullptr);
    check_result(name + " walk: loss", loss);
    check_result(name + " walk: query gradient", query_grad);
    check_result(name + " walk: key gradient", key_grad);
  }
  Floats transition(kRows * kRows);
  current_loss_kernels().compute_transition_matrix(keys, {0.01, true, 5, Strategy::automatic},
                                                   transition.data(), kThreadCount);
  check_result("transition matrix", transition);
  current_contrastive_kernels().compute_loss_and_grads(
      {queries, keys, {}, mask.data(), nullptr, nullptr, nullptr, 1, 10, true, true, false, kThreadCount},
      {loss.data(), nullptr, query_grad.data(), key_grad.data(), nullptr, nullptr});
  check_result("CLIP: loss", loss);
  check_result("CLIP: key gradient", key_grad);
}

void check_layers() {
  constexpr int kHidden = 45;
  const Floats x = make_clusters(), grad_output = make_random(kRows * kFeatures);
  Floats weights = make_random(2 * kHidden * (kFeatures + 1)), grads(weights.size()), running(2 * kHidden, 1);
  constexpr int kSecond = kHidden * kFeatures, kScale = 2 * kSecond, kShift = kScale + kHidden;
  const Mlp mlp{{{kFeatures, kHidden, &weights[0], &weights[kScale], &weights[kShift], running.data(),
                  &grads[0], &grads[kScale], &grads[kShift], true, 0.2f},
                 {kHidden, kFeatures, &weights[kSecond], nullptr, nullptr, nullptr, &grads[kSecond], nullptr,
                  nullptr, false, 0}},
                2,
                0.1f,
                1e-5f};
  const LayerKernels& kernels = current_layer_kernels();
  Floats output(x.size()), grad_input(x.size()), cache(kernels.get_cache_size(mlp, kRows) + 16);
  float* const aligned_cache = reinterpret_cast<float*>((std::uintptr_t(cache.data()) + 63) / 64 * 64);
  const MlpCall forward{&mlp, kRows, nullptr, x.data(), output.data(), aligned_cache, false, 7},
      backward{&mlp, kRows, nullptr, grad_output.data(), grad_input.data(), aligned_cache, false, 0};
  kernels.run_forward(&forward, 1, kThreadCount);
  kernels.run_backward(&backward, 1, kThreadCount);
  check_result("layers: output", output);
  check_result("layers: running statistics", running);
  check_result("layers: input gradient", grad_input);
  check_result("layers: weight gradients", grads);
  Floats exp_avg(weights.size()), exp_avg_sq(weights.size(), 1), ema(kSecond);
  kernels.apply_adam({std::int64_t(weights.size()), kSecond, weights.data(), exp_avg.data(),
                      exp_avg_sq.data(), ema.data(), grads.data(), 0.1f, 0.9f, 0.99f, 1e-8f, 0.98f,
                      kThreadCount});
  check_result("Adam: weights", weights);
  check_result("Adam: moving average", ema);
  for (const int row_count : {kRows, 1}) {
    kernels.run_inference({&mlp, row_count, nullptr, x.data(), output.data(), nullptr, true, 0},
                          kThreadCount);
    check_result("inference on " + std::to_string(row_count) + " rows",
                 Floats(output.begin(), output.begin() + row_count * kFeatures));
  }
}

void check_neighbors() {
  constexpr int kCount = 7;
  const Floats points = make_random(kRows * kFeatures), keys = make_random(kRows * kFeatures);
  Floats distances(kRows * kCount), weights(kRows, 1), scores(kRows), sums(kCount * kFeatures),
      totals(kCount);
  Indices indices(kRows * kCount), labels(kRows);
  for (const int row_count : {1, kRows}) {
    current_knn_kernels().compute_top_k({row_count, kRows, kFeatures, kCount, points.data(), keys.data(),
                                         nullptr, true, distances.data(), indices.data(), kThreadCount});
    check_result("kNN of " + std::to_string(row_count) + " rows: distances", distances);
    check_result("kNN of " + std::to_string(row_count) + " rows: indices", indices, 0);
  }
  current_knn_kernels().assign_to_centers({kRows, kFeatures, 1, kCount, points.data(), weights.data(),
                                           keys.data(), labels.data(), scores.data(), sums.data(),
                                           totals.data(), kThreadCount});
  check_result("k-means: labels", labels, 0);
  check_result("k-means: sums", sums);

  Floats memberships = make_random(kRows * kFeatures);
  for (float& membership : memberships) membership += 1;
  std::vector<double> votes(kRows * kFeatures);
  current_row_kernels().compute_votes(
      {kRows, kCount, kFeatures, distances.data(), indices.data(), memberships.data(), 0, 12, votes.data()},
      kThreadCount);
  check_result("votes", votes);
}

void check_rows() {
  const Floats x = make_clusters(), target = make_clusters(), weights = make_random(kRows);
  const std::vector<double> low(kFeatures, 0), high(kFeatures, 3), center(kFeatures, 1), scale(kFeatures, 2);
  Floats result(x.size());
  current_row_kernels().scale_columns({kRows, kFeatures, x.data(), false, low.data(), high.data(),
                                       center.data(), scale.data(), true, 1e6f, result.data()},
                                      kThreadCount);
  check_result("column scaling", result);
  current_row_kernels().compute_row_errors(
      {kRows, kFeatures, x.data(), target.data(), true, weights.data(), result.data()}, kThreadCount);
  check_result("cosine gradient", result);
}

}  // namespace

int main(int argument_count, char** arguments) {
  const std::string mode = argument_count == 3 ? arguments[1] : "";
  is_writing = mode == "write";
  if (is_writing || mode == "compare") file = std::fopen(arguments[2], is_writing ? "wb" : "rb");
  if (!file)
    return std::fputs("usage: cross_check write|compare FILE, where FILE must be accessible\n", stderr), 2;
  select_isa("baseline");  // the x86 builds above it train with integer products
  check_loss();
  check_layers();
  check_neighbors();
  check_rows();
  if (!is_writing) std::printf("%d of %d results differ\n", failure_count, result_count);
  return std::fclose(file) || failure_count;
}
