#include "format/foreign/common/export.h"

#include <algorithm>
#include <array>
#include <set>

#include "format/base/value_access.h"
#include "format/file/arena.h"
#include "format/file/metadata.h"
#include "format/foreign/common/import.h"
#include "format/foreign/common/replace.h"
#include "format/io/files.h"
#include "format/io/upload.h"
#include "format/view/fields.h"

namespace ckpt::foreign {
namespace {

// Writers mostly wait for the disk, and each may hold a band.
constexpr unsigned kMinWriters = 2;
constexpr unsigned kMaxWriters = 4;
constexpr std::uint64_t kBatchBytes = 4 * kPieceBytes;

// Each band of a rearranged field costs a pass over the field, since a Source is read in whole pieces. Past this size
// it goes through a scratch file, from which any range can be read.
constexpr std::uint64_t kMostRereadBytes = 4 * BandCache::kBandBytes;

using Poll = std::function<Status()>;

// Returns the CRC-32 of what it wrote, if that is wanted. Without a file it only reads.
Result<std::uint32_t> copy_tensor(const Payload& payload, File* file, bool with_crc, const Poll& poll) {
  const std::uint64_t width = dtype_width(payload.view.dtype);
  const std::uint64_t elements = payload.view.elements();
  // An uncached file is written fastest from memory that is aligned as the place in the file is.
  const std::uint64_t batch = std::min(kBatchBytes / width, elements);
  const Arena stage = CKPT_TRY(Arena::allocate(batch * width + kBlockBytes));
  const BandCache bands(1);
  std::uint32_t crc = 0;
  for (std::uint64_t done = 0; done < elements; done += batch) {
    const auto buffer = stage.bytes().subspan(payload.offset % kBlockBytes, std::min(batch, elements - done) * width);
    CKPT_TRY(bands.read(payload.view, done, buffer));
    if (with_crc) crc = crc32(crc, buffer);
    if (file != nullptr) CKPT_TRY(write_all(*file, payload.offset + done * width, buffer));
    if (poll) CKPT_TRY(poll());
  }
  return crc;
}

Result<std::uint32_t> copy_through_scratch(FileSystem& fs, Payload payload, File& file, const Path& beside,
                                           const Poll& poll) {
  std::shared_ptr<const Blob>& blob = payload.view.parts.front().blob;
  const PendingFile scratch = CKPT_TRY(PendingFile::create(fs, beside));
  CKPT_TRY(copy_tensor({0, dense_view(blob, DType::u8, {blob->size()})}, &scratch.file(), false, poll));
  Store spilled(fs);
  blob = spilled.add_blob(CKPT_TRY(spilled.add_file(scratch.file().path())), "a scratch file");
  return copy_tensor(payload, &file, true, poll);
}

// An upload takes its bytes in order, so the CRCs that go before the tensors cost a pass of their own.
Status upload_in_order(const OutFile& planned, Upload& upload, const Poll& poll) {
  std::vector<std::uint32_t> crcs;
  for (const Payload& payload : planned.frame ? std::span(planned.payloads) : std::span<const Payload>()) {
    crcs.push_back(CKPT_TRY(copy_tensor(payload, nullptr, true, poll)));
  }
  const std::vector<Literal> framing = planned.frame ? planned.frame(crcs) : std::vector<Literal>();
  struct Stretch {
    Extent place;
    const Literal* literal;
    const Payload* payload;
  };
  std::vector<Stretch> stretches{{{planned.bytes, planned.bytes}}};
  for (const std::vector<Literal>* literals : {&planned.literals, &framing}) {
    for (const Literal& one : *literals) stretches.push_back({{one.offset, one.offset + one.bytes.size()}, &one});
  }
  for (const Payload& one : planned.payloads) {
    stretches.push_back({{one.offset, one.offset + one.view.bytes()}, nullptr, &one});
  }
  std::ranges::sort(stretches, {}, [](const Stretch& one) { return std::pair(one.place.begin, one.place.end); });
  CKPT_TRY(upload.resize(planned.bytes));
  const std::array<std::byte, kBlockBytes> zeros{};
  std::uint64_t done = 0;
  for (const auto& [place, literal, payload] : stretches) {
    for (; done < place.begin; done = std::min(done + zeros.size(), place.begin)) {
      CKPT_TRY(write_all(upload, done, std::span(zeros).first(std::min(zeros.size(), place.begin - done))));
    }
    if (literal != nullptr) CKPT_TRY(write_all(upload, done, bytes_of(literal->bytes)));
    if (payload != nullptr) CKPT_TRY(copy_tensor(*payload, &upload, false, poll));
    done = place.end;
  }
  return upload.sync();
}

}  // namespace

Error past_own_limit(Error error) {
  error.message =
      "the output could not be read again, so it is not written: " + error.message + " A .ckpt file holds more.";
  error.path.clear();
  return error;
}

void OutFile::append(std::string literal) {
  const std::uint64_t offset = std::exchange(bytes, bytes + literal.size());
  literals.push_back({offset, std::move(literal)});
}

void OutFile::append(View view) {
  const std::uint64_t offset = std::exchange(bytes, bytes + view.bytes());
  payloads.push_back({offset, std::move(view)});
}

Export::Export(FileSystem& fs, const Source& source)
    : fs_(fs),
      catalog_(source.catalog()),
      fields_(field_views(source)),
      written_(fields_.size()),
      excused_(fields_.size()) {
  // A model's config describes its weights, and so is not lost where there is no place for one.
  for (const std::string& name : references_of(manifest().metadata[kHfFoldersKey])) {
    if (const std::optional<std::size_t> storage = catalog_.find(name)) excuse(*storage);
  }
}

View Export::field(std::size_t index) {
  written_[index] = true;
  return fields_[index];
}

void Export::add_text(std::string name, std::string text) {
  files_.emplace_back(OutFile{std::move(name)}).append(std::move(text));
}

void Export::add_attachments() {
  for (std::size_t index = 0; index < catalog_.plan().size(); ++index) {
    if (catalog_.plan()[index].attachment && !excused_[index])
      files_.emplace_back(OutFile{catalog_.plan()[index].name}).append(field(index));
  }
}

bool Export::has_file(std::string_view name) const { return std::ranges::count(files_, name, &OutFile::name) != 0; }

std::vector<std::string> Export::left_out() const {
  std::vector<std::string> names;
  for (std::size_t index = 0; index < catalog_.plan().size(); ++index) {
    if (excused_[index] && !written_[index]) names.push_back(catalog_.plan()[index].name);
  }
  return names;
}

std::vector<std::string> Export::losses() const {
  constexpr std::array kKinds{"the AdamW moments of",
                              "the optimizer's tensors",
                              "the side files",
                              "the tensors",
                              "the digests of the omitted weights",
                              "the quantised types of"};
  std::array<std::vector<std::string>, kKinds.size()> names;
  for (std::size_t field = 0; field < written_.size(); ++field) {
    const Storage& storage = catalog_.storage_of(field);
    const FieldKind kind = catalog_.field(field).kind;
    if (excused_[field]) continue;
    if (written_[field] && !storage.block_type.empty()) names[5].push_back(storage.name);
    if (written_[field] || kind == FieldKind::second_moment) continue;
    names.at(kind == FieldKind::first_moment ? 0
             : storage.slot                  ? 1
             : storage.attachment            ? 2
                                             : 3)
        .push_back(storage.name);
  }
  for (const Omitted& weight : manifest().omitted) {
    if (!omitted_excused_) names[4].push_back(weight.name);
  }
  std::vector<std::string> all;
  for (std::size_t kind = 0; kind < kKinds.size(); ++kind) {
    if (!names.at(kind).empty()) all.push_back(fmt::format("{} {}", kKinds.at(kind), some_of(names.at(kind))));
  }
  all.insert(all.end(), losses_.begin(), losses_.end());
  return all;
}

Status Export::write(const OutFile& planned, File& file, const Path& scratch, const Work& work) const {
  if (auto* upload = dynamic_cast<Upload*>(&file)) return upload_in_order(planned, *upload, work.poll);
  CKPT_TRY(file.resize(planned.bytes));
  std::vector<std::uint32_t> crcs(planned.payloads.size());
  const Work bounded{std::clamp(work.threads, kMinWriters, kMaxWriters), work.poll};
  CKPT_TRY(parallel_for(crcs.size(), bounded, [&](std::uint64_t index, unsigned worker) {
    const Payload& payload = planned.payloads[index];
    const Poll poll = worker == 0 ? work.poll : Poll();
    const bool spill = payload.view.bytes() > kMostRereadBytes && !payload.view.stride_order().empty();
    return (spill ? copy_through_scratch(fs_, payload, file, scratch, poll)
                  : copy_tensor(payload, &file, bool(planned.frame), poll))
        .map([&](std::uint32_t crc) { crcs[index] = crc; });
  }));
  const std::vector<Literal> framing = planned.frame ? planned.frame(crcs) : std::vector<Literal>();
  for (const std::vector<Literal>* literals : {&planned.literals, &framing}) {
    for (const Literal& literal : *literals) CKPT_TRY(write_all(file, literal.offset, bytes_of(literal.bytes)));
  }
  return {};
}

Status Export::write_file(const Path& path, const Work& work) const {
  PendingFile pending = CKPT_TRY(PendingFile::create(fs_, path, Access::create_uncached));
  const Path temporary = pending.file().path();
  Status done = write(files_.front(), pending.file(), path, work).and_then([&] { return pending.commit(); });
  if (!done && done.error().path == temporary) done.error().path = path;
  return done;
}

Status Export::fill_folder(const Path& folder, const Work& work) const {
  std::set<Path> folders{folder};
  for (const OutFile& planned : files_) {
    const Path path = folder / planned.name;
    if (folders.insert(folder_of(path)).second) CKPT_TRY(make_folders(fs_, folder_of(path)));
    const std::unique_ptr<File> file = CKPT_TRY(fs_.open(path, Access::create_uncached));
    CKPT_TRY(write(planned, *file, path, work));
    CKPT_TRY(file->sync());
    CKPT_TRY(file->close());
  }
  for (const Path& each : folders) CKPT_TRY(fs_.sync_folder(each));
  return {};
}

Status Export::write_folder(const Path& path, const Work& work) const {
  std::set<std::string> names;
  for (const OutFile& planned : files_) {
    if (stays_inside(planned.name) && names.insert(planned.name).second) continue;
    return about(planned.name,
                 fail(Code::InvalidName, "the file name {} leaves the folder, or is needed twice.", planned.name));
  }
  if (is_url(path)) {
    return upload_folder(fs_, path, names, [&](const std::string& name, File& file) {
      return write(*std::ranges::find(files_, name, &OutFile::name), file, path, work);
    });
  }
  return put_folder(fs_, path, names, [&](const Path& folder) { return fill_folder(folder, work); });
}

}  // namespace ckpt::foreign
