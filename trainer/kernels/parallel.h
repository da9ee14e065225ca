// The only place where kernels meet threads. Tasks write disjoint outputs, so which thread runs one changes no byte.
#pragma once

#include <algorithm>
#include <cstddef>

namespace ckpt::kernels {

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit; }
constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return divide_up(value, unit) * unit; }

struct Range {
  std::size_t begin, end;

  [[nodiscard]] constexpr std::size_t size() const { return end - begin; }
};

// Part `index` of [0, count) cut into `parts` nearly equal ones, each of which starts at a multiple of `unit`.
constexpr Range split(std::size_t count, std::size_t unit, std::size_t parts, std::size_t index) {
  const std::size_t units = divide_up(count, unit);
  return {std::min(count, units * index / parts * unit), std::min(count, units * (index + 1) / parts * unit)};
}

void run_team(void (*function)(const void*), const void* context);

// Calls body() on this thread, and keeps the others ready for the kernels that it calls, which then meet at no barrier.
// Worth it around any series of short kernels. Calls may nest. The body may wait, but must not throw.
template <class Body>
void with_team(const Body& body) {
  run_team([](const void* context) { (*static_cast<const Body*>(context))(); }, &body);
}

using TaskFunction = void (*)(const void* context, std::size_t task, float* scratch);
void run_tasks(std::size_t tasks, std::size_t scratch_floats, TaskFunction function, const void* context);

// Calls body(task, scratch) for every task, with denormals flushed to zero. `scratch` is 64-byte aligned, belongs to
// the calling thread, and is allocated only when a call asks for more than any before it.
template <class Body>
void parallel_tasks(std::size_t tasks, std::size_t scratch_floats, const Body& body) {
  const TaskFunction call = [](const void* context, std::size_t task, float* scratch) {
    (*static_cast<const Body*>(context))(task, scratch);
  };
  run_tasks(tasks, scratch_floats, call, &body);
}

// How many ranges `floats` floats of light work are worth cutting into.
std::size_t parts_worth(std::size_t floats);

// Calls body(range) on ranges that tile [0, count) and start at multiples of `unit`. An item is `item_floats` of work.
template <class Body>
void parallel_ranges(std::size_t count, std::size_t unit, std::size_t item_floats, const Body& body) {
  const std::size_t parts = std::min(parts_worth(count * item_floats), divide_up(count, unit));
  parallel_tasks(parts, 0, [&](std::size_t part, float*) { body(split(count, unit, parts, part)); });
}

}  // namespace ckpt::kernels
