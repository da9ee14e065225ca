#include "format/run/joint_reading.h"

#include "format/run/commit.h"
#include "format/run/shares.h"

namespace ckpt {

Digest identity_of(const Source& source) {
  if (const auto* reader = dynamic_cast<const Reader*>(&source)) return reader->root().value_or(Digest());
  return digest_of(bytes_of(encode_manifest(source.catalog().manifest())));
}

Result<std::string> JointReading::give(Order order, const Source* source) {
  std::string message;
  pack(message, order);
  if (source != nullptr && ranks_.size() > 1) {
    pack(message, identity_of(*source));
    message += Path(source->path()).lexically_relative(base_).native();
  }
  return broadcast(ranks_, std::move(message));
}

Result<Examination> JointReading::examine_share(const Result<const Source*>& source, bool with_check) {
  Examination found = CKPT_TRY(agree(ranks_, source.and_then([&](const Source* opened) {
    return ckpt::examine(*opened, with_check ? check_ : HealthCheck(), work_, {},
                         own_pieces(opened->catalog(), ranks_));
  })));
  for (std::vector<Error>* errors : {&found.damage, &found.unhealthy, &found.warnings}) {
    *errors = CKPT_TRY(all_gather(ranks_, std::move(*errors)));
  }
  return found;
}

Result<Examination> JointReading::examine(const Source& source, bool with_check) {
  CKPT_TRY(give(with_check ? Order::examine_with_check : Order::examine, &source));
  return examine_share(&source, with_check);
}

Status JointReading::conclude(const Result<const Source*>& choice) {
  const Source* const source = choice.value_or(nullptr);
  CKPT_TRY(give(source != nullptr ? Order::take : Order::give_up, source));
  return agree(ranks_, choice.map([](const Source*) {}));
}

Result<std::unique_ptr<Source>> JointReading::follow(const Open& open) {
  Result<std::unique_ptr<Source>> source = nullptr;
  std::string opened;  // the identity and the name of that
  while (true) {
    const std::string message = CKPT_TRY(broadcast(ranks_, ""));
    std::string_view rest = message;
    const auto order = unpack<Order>(rest);
    if (order == Order::give_up) return agree(ranks_, Result<std::unique_ptr<Source>>(nullptr));
    if (std::exchange(opened, std::string(rest)) != rest) {
      const auto identity = unpack<Digest>(rest);
      Path path = rest == "." ? base_ : base_ / rest;
      if (is_url(base_) && (rest == ".." || rest.starts_with("../"))) {  // a store takes dots as they are
        path = folder_of(base_) / rest.substr(std::min<std::size_t>(rest.size(), 3));
      }
      source = open(path).map_error(not_shared);
      if (const Status index = source ? (*source)->check_index() : Status();
          index && source && identity_of(**source) != identity) {
        source = at(path.native(), fail(Code::UnfitFileSystem, "this is another file than rank 0 sees there."));
      }
    }
    if (order == Order::take) return agree(ranks_, std::move(source));
    const Result<const Source*> view = source ? Result<const Source*>(source->get()) : Failure(source.error());
    std::ignore = examine_share(view, order == Order::examine_with_check);  // the leader hears of it too
  }
}

}  // namespace ckpt
