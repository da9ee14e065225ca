// Fits a matrix with Adam under MPI. Every rank has the weights, but only its own share of the moments. It goes on from
// wherever it was stopped, on any number of ranks, and writes the same files on all of them.
//
//   mpirun -n 2 mpi_engine RUN STEPS
#include <ckpt/ckpt.h>
#include <mpi.h>

#include <array>
#include <cmath>
#include <csignal>
#include <iostream>

namespace {

constexpr std::uint64_t kRows = 701, kColumns = 600;
constexpr double kRate = 0.05, kBeta1 = 0.9, kBeta2 = 0.999, kEps = 1e-8;

// The library's two channels are communicators of their own, so its messages never meet the engine's.
ckpt::Communicator connect() {
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  std::array<MPI_Comm, 2> channels{};
  for (MPI_Comm& channel : channels) MPI_Comm_dup(MPI_COMM_WORLD, &channel);
  const auto exchange = [channels](int channel, auto sends, auto receives) {
    std::vector<MPI_Request> requests(sends.size() + receives.size());
    MPI_Request* request = requests.data();
    for (const auto& [peer, bytes] : receives) {
      MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, static_cast<int>(peer), 0, channels.at(channel),
                request++);
    }
    for (const auto& [peer, bytes] : sends) {
      MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, static_cast<int>(peer), 0, channels.at(channel),
                request++);
    }
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  };
  return {static_cast<unsigned>(rank), static_cast<unsigned>(size), exchange};
}

void train(const char* folder, std::uint64_t steps, const ckpt::Communicator& ranks) {
  // Each rank updates a range of the flattened matrix.
  std::vector<int> firsts, counts;
  for (std::uint64_t rank = 0; rank < ranks.size; ++rank) {
    firsts.push_back(static_cast<int>(kRows * kColumns * rank / ranks.size));
    counts.push_back(static_cast<int>(kRows * kColumns * (rank + 1) / ranks.size) - firsts.back());
  }
  const std::uint64_t first = firsts[ranks.rank], count = counts[ranks.rank];
  const ckpt::Tensor::Box share{.origin = {first}, .size = {count}};

  std::vector<float> weight(kRows * kColumns), mean(count), square(count);
  std::uint64_t step = 0;
  const std::vector<ckpt::Tensor> tensors{{.name = "weight",
                                           .shape = {kRows, kColumns},
                                           .data = weight.data(),
                                           .step = &step,
                                           .slots = {{.name = "exp_avg", .data = mean.data(), .box = share},
                                                     {.name = "exp_avg_sq", .data = square.data(), .box = share}}}};
  const ckpt::Value::Map options{{"lr", kRate}, {"betas", ckpt::Value::Tuple{{kBeta1, kBeta2}}}, {"eps", kEps}};
  const std::vector<ckpt::OptimizerSettings> optimizers{{.class_name = "Adam", .groups = {{options, {"weight"}}}}};

  ckpt::Run run(folder, {.keep = 2, .save_every = "10", .stop_on = {SIGUSR1}, .ranks = ranks});
  run.resume(tensors);
  if (ranks.rank == 0) std::cout << "starting from step " << step << " on " << ranks.size << " ranks\n" << std::flush;

  for (bool stop = false; step < steps && !stop;) {
    run.release();  // from here on, the weights and the moments may change
    ++step;
    const double corrections[] = {1 - std::pow(kBeta1, step), 1 - std::pow(kBeta2, step)};
    for (std::uint64_t i = 0; i < count; ++i) {
      const double gradient = weight[first + i] - static_cast<double>((first + i) % 7);
      mean[i] = static_cast<float>(kBeta1 * mean[i] + (1 - kBeta1) * gradient);
      square[i] = static_cast<float>(kBeta2 * square[i] + (1 - kBeta2) * gradient * gradient);
      weight[first + i] -=
          static_cast<float>(kRate * mean[i] / corrections[0] / (std::sqrt(square[i] / corrections[1]) + kEps));
    }
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_FLOAT, weight.data(), counts.data(), firsts.data(), MPI_FLOAT, MPI_COMM_WORLD);
    run.log(step, {{"loss", std::abs(weight[1] - 1.0)}});
    stop = run.stop_requested();
    if (run.due(step) || step == steps) run.start_save(step, tensors, {}, optimizers);
  }
  run.wait();
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0;  // a save in the background sends from a thread of its own
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  int status = 0;
  try {
    if (argc != 3 || level != MPI_THREAD_MULTIPLE)
      throw std::invalid_argument("usage: mpi_engine RUN STEPS, under an MPI with threads");
    train(argv[1], std::stoull(argv[2]), connect());
  } catch (const std::exception& failure) {
    std::cerr << failure.what() << '\n';  // every rank gets the same one
    status = 1;
  }
  MPI_Finalize();
  return status;
}
