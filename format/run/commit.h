// The one way in which a .ckpt file comes to be, from one process or from several that share a file system or a store.
#pragma once

#include "format/file/writer.h"
#include "format/io/files.h"
#include "format/run/shard.h"

namespace ckpt {

// Asked once the file is written, and before it gets its name. It may add to the verdict, or refuse the file.
using Approval = std::function<Status(Written&)>;

// Collective. Replicas are compared first. Then each rank writes its own pieces (schedule.h), and the file
// appears, durably, once all ranks have synced, or not at all. A retry goes into a new file; a store's requests have
// their own.
// Only the leader's `retry` and `approve` are asked, and only its result has the root.
[[nodiscard]] Result<Written> write_checkpoint(FileSystem& fs, const Path& path, const Shard& shard,
                                               const HealthCheck& check, const Work& work, const Retry& retry = {},
                                               const Approval& approve = {}, Ranks& ranks = Ranks::alone());

// Collective. The outcome of writing it, without a file.
[[nodiscard]] Result<Written> hash_checkpoint(const Shard& shard, const HealthCheck& check, const Work& work,
                                              Ranks& ranks = Ranks::alone());

// Collective. What field_digest() would give for each field of the whole.
[[nodiscard]] Result<std::vector<Digest>> field_digests(const Shard& shard, const Work& work, Ranks& ranks);

// Collective, once a file is saved, so it cannot fail. Only the leader has weighed the buffers.
[[nodiscard]] std::optional<Error> as_the_leader_found(Ranks& ranks, std::optional<Error> unhealthy);

// For a rank that fails to open a file which the leader has.
[[nodiscard]] Error not_shared(Error error);

}  // namespace ckpt
