// Fits four numbers with Adam, in memory of its own, and goes on from wherever it was stopped.
//
//   own_buffers RUN STEPS
#include <ckpt/ckpt.h>

#include <array>
#include <cmath>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: own_buffers RUN STEPS\n";
    return 2;
  }
  const std::array<float, 4> target{1, -2, 3, -4};
  std::array<float, 4> weight{}, first{}, second{};
  const std::vector<ckpt::Tensor> tensors{{.name = "weight",
                                           .shape = {4},
                                           .data = weight.data(),
                                           .first_moment = first.data(),
                                           .second_moment = second.data()}};

  ckpt::Run run(argv[1], /*keep=*/2);
  const std::optional<ckpt::Run::Resumed> resumed = run.resume(tensors);
  std::uint64_t step = resumed ? resumed->step : 0;
  std::cout << "starting from step " << step << '\n';

  for (const std::uint64_t steps = std::stoull(argv[2]); step < steps;) {
    ++step;
    run.release();  // from here on, the weights may change
    for (std::size_t i = 0; i < weight.size(); ++i) {
      const float gradient = weight[i] - target[i];
      first[i] = 0.9F * first[i] + 0.1F * gradient;
      second[i] = 0.999F * second[i] + 0.001F * gradient * gradient;
      const double mean = first[i] / (1 - std::pow(0.9, step));
      const double spread = std::sqrt(second[i] / (1 - std::pow(0.999, step)));
      weight[i] -= static_cast<float>(0.1 * mean / (spread + 1e-8));
    }
    if (step % 10 == 0) run.start_save(step, tensors, ckpt::Value::Map{{"lr", 0.1}});
  }
  run.wait();
  std::cout << "weight[0] = " << weight[0] << '\n';
} catch (const ckpt::Exception& failure) {
  std::cerr << failure.what() << '\n';
  return static_cast<int>(ckpt::fault_of(failure.error().code));
}
