#include "format/io/object_store.h"

#include <algorithm>
#include <random>

#include "format/base/parallel.h"
#include "format/io/progress.h"

namespace ckpt {

Result<StoreReply> ObjectStore::send(const StoreRequest& request) {
  constexpr std::chrono::duration<double> kLongestPause(20);
  const unsigned most = std::min(settings.attempts, is_down_                ? 2
                                                    : request.attempts != 0 ? request.attempts
                                                                            : settings.attempts);
  const auto began = std::chrono::steady_clock::now();
  std::chrono::duration<double> pause = settings.first_pause;
  for (unsigned number = 1;; ++number, pause = std::min(2 * pause, kLongestPause)) {
    Result<StoreReply> reply = at(request.path.native(), attempt(request, number));
    if (reply) reply->attempts += number - 1;
    if (reply || reply.error().code == Code::NotFound) is_down_ = has_told_ = false;
    if (reply || reply.error().code != Code::Interrupted) return reply;
    // Attempts that stall take longer than their pauses do.
    if (number >= most || (number >= 3 && std::chrono::steady_clock::now() - began > most * std::chrono::seconds(8))) {
      if (request.attempts == 0) is_down_ = true;
      reply.error().code = Code::IoError;
      if (number > 1) reply.error().message += say(" It was tried {} times.", number);
      return reply;
    }
    if (std::chrono::steady_clock::now() - began > std::chrono::seconds(5) && !has_told_.exchange(true)) {
      tell_progress(say("{}: still trying, since ", request.path.native()) + reply.error().message);
    }
    // So that the ranks of a job that is throttled do not all come back at once.
    std::random_device random;
    CKPT_TRY(Interruptible::sleep(pause * std::uniform_real_distribution(0.5, 1.0)(random)));
  }
}

Result<std::vector<std::string>> ObjectStore::list(const Path& folder) {
  std::vector<std::string> names;
  StoreRequest request{StoreRequest::Kind::list, folder / ""};
  do {
    const StoreReply reply = CKPT_TRY(send(request));
    names.insert(names.end(), reply.names.begin(), reply.names.end());
    request.page = reply.next_page;
  } while (!request.page.empty());
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

Status ObjectStore::abort_uploads(const Path& prefix, const std::function<bool(const UnfinishedUpload&)>& unwanted) {
  StoreRequest request{StoreRequest::Kind::list_uploads, prefix};
  do {
    const StoreReply reply = CKPT_TRY(send(request));
    for (const UnfinishedUpload& upload : reply.uploads) {
      if (!unwanted(upload)) continue;
      const Path path = prefix.native() + upload.name;
      const Result<StoreReply> aborted =
          send({.kind = StoreRequest::Kind::abort_upload, .path = path, .upload = upload.id});
      if (!aborted && aborted.error().code != Code::NotFound) return Failure(aborted.error());
    }
    request.page = reply.next_page;
  } while (!request.page.empty());
  return {};
}

}  // namespace ckpt
