#include "trainer/model/import.h"

#include <algorithm>

#include "format/view/cast.h"

namespace ckpt {

Result<Import> find_import(const Source& source) {
  FoundModel found = CKPT_TRY(find_model(source));
  Plan plan = model_plan(found.config);
  for (std::size_t index = 0; index < plan.size(); ++index) {
    const FoundTensor& tensor = found.tensors.at(index);
    const Storage& theirs = source.catalog().plan()[tensor.storage];
    Storage& ours = plan[index];
    if (!tensor.is_buffer()) ours.role = theirs.role == Role::trainable ? Role::trainable : Role::frozen;
    ours.step = theirs.step;
    ours.init = theirs.init;
  }
  return Import{std::move(found), std::move(plan)};
}

Status load_import(const Import& import, Take take, const State& state, const Work& work) {
  constexpr std::uint64_t kTaskElements = kPieceBytes;  // whole pieces, whatever the dtype
  struct Task {
    View view;
    std::uint64_t first;
    std::span<std::byte> out;
  };
  std::vector<Task> tasks;
  for (std::size_t index = 0; index < import.tensors.size(); ++index) {
    FoundTensor origin = import.tensors[index];
    for (const FieldKind kind : std::span(kFieldKinds).first(take == Take::weights ? 1 : kFieldKinds.size())) {
      const std::span<std::byte> out = state.bytes(index, kind);
      const DType dtype = kind == FieldKind::data ? state.plan()[index].dtype : DType::f32;
      const View view = cast(origin.views[kind], dtype, origin.name);
      const std::uint64_t width = dtype_width(dtype);
      // Any range of a transposed matrix needs all of its pieces.
      const std::uint64_t most = view.stride_order().empty() ? kTaskElements * width : out.size();
      for (std::uint64_t first = 0; first < out.size() && !view.parts.empty(); first += most) {
        tasks.push_back({view, first / width, out.subspan(first, std::min(most, out.size() - first))});
      }
    }
  }
  return parallel_for(tasks.size(), work, [&](std::uint64_t index, unsigned) {
    return tasks[index].view.read(tasks[index].first, tasks[index].out);
  });
}

}  // namespace ckpt
