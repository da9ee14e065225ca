#include "trainer/model/import.h"

#include <algorithm>

#include "format/layout/checked.h"
#include "format/layout/floats.h"

namespace ckpt {
namespace {

// A stretch of a field that cannot be read straight into the State: elements [first, end) of the tensor as stored.
struct Conversion {
  std::size_t field;
  const foreign::FoundTensor* origin;
  std::span<float> out;  // the whole tensor
  std::uint64_t first, end;
};

// One for each piece of the field that the tensor overlaps.
void cut_into_pieces(const Catalog& catalog, Conversion next, std::vector<Conversion>& conversions) {
  const std::uint64_t per_piece = kPieceBytes / dtype_width(catalog.field(next.field).dtype);
  for (; next.first < next.out.size(); next.first = next.end) {
    const std::uint64_t left_in_piece = per_piece - (next.origin->first_element + next.first) % per_piece;
    next.end = std::min<std::uint64_t>(next.out.size(), next.first + left_in_piece);
    conversions.push_back(next);
  }
}

// `values` are the stretch of a matrix [inputs, outputs]. Taking 16 of its rows at a time fills whole cache lines.
void store_transposed(const Conversion& stretch, std::span<const float> values) {
  constexpr std::uint64_t kRowsAtOnce = 16;
  const std::uint64_t outputs = stretch.origin->shape.front();
  const std::uint64_t inputs = stretch.origin->shape.back();
  for (std::uint64_t first = stretch.first; first < stretch.end; first += kRowsAtOnce * outputs) {
    const std::uint64_t end = std::min(stretch.end, first + kRowsAtOnce * outputs);
    for (std::uint64_t top = first; top < std::min(end, first + outputs); ++top) {
      float* to = &stretch.out[top % outputs * inputs + top / outputs];
      for (std::uint64_t at = top; at < end; at += outputs) *to++ = values[at - stretch.first];
    }
  }
}

struct Buffers {
  std::vector<std::byte> stored;
  std::vector<float> values;
};

Status convert(const Source& source, const Conversion& stretch, Buffers& buffers) {
  const DType dtype = source.catalog().field(stretch.field).dtype;
  const std::uint64_t count = stretch.end - stretch.first;
  buffers.stored.resize(count * dtype_width(dtype));
  CKPT_TRY(read_range(source, stretch.field, (stretch.origin->first_element + stretch.first) * dtype_width(dtype),
                      buffers.stored));
  if (stretch.origin->transposed) {
    buffers.values.resize(count);
    to_f32(dtype, buffers.stored, buffers.values);
    store_transposed(stretch, buffers.values);
  } else {
    to_f32(dtype, buffers.stored, stretch.out.subspan(stretch.first, count));
  }
  return {};
}

}  // namespace

Result<Import> find_import(const Source& source) {
  foreign::FoundModel found = CKPT_TRY(foreign::find_model(source));
  Plan plan = model_plan(found.config);
  for (std::size_t index = 0; index < plan.size(); ++index) {
    const foreign::FoundTensor& tensor = found.tensors.at(index);
    const Storage& theirs = source.catalog().plan()[tensor.storage];
    Storage& ours = plan[index];
    if (!tensor.is_buffer()) ours.role = theirs.role == Role::trainable ? Role::trainable : Role::frozen;
    ours.step = theirs.step;
    ours.init = theirs.init;
  }
  return Import{found.config, std::move(plan), std::move(found)};
}

Status load_import(const Source& source, const Import& import, Take take, const State& state, const Work& work) {
  const Source& plain = import.origin.in(source);
  const Layout& layout = plain.catalog().layout();
  FieldSpans whole(layout.fields().size());
  std::vector<Conversion> conversions;
  for (std::size_t index = 0; index < import.origin.tensors.size(); ++index) {
    const foreign::FoundTensor& origin = import.origin.tensors[index];
    for (const FieldKind kind : {FieldKind::data, FieldKind::first_moment, FieldKind::second_moment}) {
      const std::optional<std::size_t> field =
          layout.find(kind == FieldKind::data ? origin.values : origin.storage, kind);
      const std::span<float> out = state.floats(index, kind);
      if (!field || out.empty() || (take == Take::weights && kind != FieldKind::data)) continue;
      const Field& theirs = layout.fields()[*field];
      if (theirs.dtype == DType::f32 && theirs.elements == out.size() && !origin.transposed && whole[*field].empty()) {
        whole[*field] = std::as_writable_bytes(out);
      } else {
        cut_into_pieces(plain.catalog(), {*field, &origin, out, 0, 0}, conversions);
      }
    }
  }
  CKPT_TRY(read_fields(plain, whole, work));
  std::vector<Buffers> buffers(std::max(work.threads, 1U));
  return parallel_for(conversions.size(), work, [&](std::uint64_t index, unsigned worker) {
    return convert(plain, conversions[index], buffers[worker]);
  });
}

}  // namespace ckpt
