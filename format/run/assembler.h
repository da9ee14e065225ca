// Brings the parts of each piece to its owner, which hashes, judges and writes it.
#pragma once

#include "format/file/writer.h"
#include "format/run/shard.h"

namespace ckpt {

class Assembler {
 public:
  // Both must outlive it.
  Assembler(Ranks& ranks, const Shard& shard);

  // For the Writer, which reads only what write() tells it to.
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const;

  // This rank's pieces, in order.
  [[nodiscard]] const std::vector<std::uint64_t>& owned() const { return owned_; }

  // Collective. Has the writer write this rank's pieces, and fills in the leader's table of digests. The ranks agree
  // after each GiB or so, so a slow disk is not taken for a rank that hangs.
  [[nodiscard]] Status write(Writer& writer, const Writer::Put& put, const Work& work);

 private:
  struct Round {
    std::map<unsigned, std::vector<std::size_t>> sends, receives;  // by peer: indexes in `given`, and in `incoming`
    std::vector<std::uint64_t> pieces;                             // that are then complete
  };

  // Fails only if the ranks lose each other. After a failure of this rank's own, it still takes part.
  [[nodiscard]] Status exchange(const Round& round, const Work& work, Status& mine);
  [[nodiscard]] Status read_own(const Schedule::Part& part, std::span<std::byte> out) const;
  [[nodiscard]] std::size_t bytes_of_incoming(std::size_t index) const;
  [[nodiscard]] Status join_digests(Writer& writer) const;

  Ranks& ranks_;
  const Shard& shard_;
  std::vector<std::uint64_t> owned_, local_;  // for the local pieces, nothing travels
  std::map<std::uint64_t, Round> rounds_;
  std::vector<std::byte> inbox_, outbox_;
  std::vector<std::size_t> places_;  // in the inbox, of the incoming parts of the present round
};

}  // namespace ckpt
