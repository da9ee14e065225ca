// Why something was refused: a typed code, and a message that says what is wrong, where, and what to do next.
// This header is installed. specs/codes.md says when each code applies.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ckpt {

// Who must act. The values are the command's exit codes.
enum class Fault { rejected = 1, usage = 2, system = 3 };

// clang-format off
#define CKPT_CODES(X)                          \
  X(AlignmentOverflow, rejected)               \
  X(ElementCountOverflow, rejected)            \
  X(ByteCountOverflow, rejected)               \
  X(ParameterExtentOverflow, rejected)         \
  X(LearnerMomentExtentOverflow, rejected)     \
  X(MomentDomainTooLarge, rejected)            \
  X(MalformedPlan, rejected)                   \
  X(EmptyFile, rejected)                       \
  X(LfsPointer, rejected)                      \
  X(HtmlPage, rejected)                        \
  X(UnknownFormat, rejected)                   \
  X(Truncated, rejected)                       \
  X(TrailingBytes, rejected)                   \
  X(ManifestTooLarge, rejected)                \
  X(HeaderDigestMismatch, rejected)            \
  X(InvalidVersion, rejected)                  \
  X(NewerVersion, system)                      \
  X(NewerFeature, system)                      \
  X(NestingTooDeep, rejected)                  \
  X(TooManyStorages, rejected)                 \
  X(RankTooLarge, rejected)                    \
  X(MalformedManifest, rejected)               \
  X(UnknownDType, rejected)                    \
  X(UnknownRole, rejected)                     \
  X(InvalidName, rejected)                     \
  X(DuplicateName, rejected)                   \
  X(InvalidStorage, rejected)                  \
  X(UnknownName, rejected)                     \
  X(InvalidSlot, rejected)                     \
  X(InvalidValue, rejected)                    \
  X(DuplicateKey, rejected)                    \
  X(FileTooLarge, rejected)                    \
  X(RootDigestMismatch, rejected)              \
  X(DigestMismatch, rejected)                  \
  X(NonZeroPadding, rejected)                  \
  X(NonFinite, rejected)                       \
  X(NegativeSecondMoment, rejected)            \
  X(ImpossibleMoments, rejected)               \
  X(MalformedMarker, rejected)                 \
  X(MarkerMismatch, rejected)                  \
  X(MissingStepFile, rejected)                 \
  X(StepMismatch, rejected)                    \
  X(NoUsableStep, rejected)                    \
  X(StepNotNewer, rejected)                    \
  X(MalformedRunFile, rejected)                \
  X(MalformedFile, rejected)                   \
  X(Unsupported, rejected)                     \
  X(TooManyValues, rejected)                   \
  X(MissingShard, rejected)                    \
  X(ReplicaMismatch, rejected)                 \
  X(MomentShapeMismatch, rejected)             \
  X(UnpairedState, rejected)                   \
  X(LossyConversion, rejected)                 \
  X(NoSuchField, rejected)                     \
  X(PlanMismatch, rejected)                    \
  X(ShapeMismatch, rejected)                   \
  X(BadData, rejected)                         \
  X(DataChanged, rejected)                     \
  X(Diverged, rejected)                        \
  X(BadUsage, usage)                           \
  X(FlagChanged, usage)                        \
  X(NotFound, system)                          \
  X(AlreadyExists, system)                     \
  X(PermissionDenied, system)                  \
  X(DiskFull, system)                          \
  X(Locked, system)                            \
  X(Interrupted, system)                       \
  X(Cancelled, system)                         \
  X(IoError, system)                           \
  X(UnfitFileSystem, system)                   \
  X(OutOfMemory, system)                       \
  X(NoSuchBucket, system)                      \
  X(WrongRegion, system)                       \
  X(ClockSkew, system)
// clang-format on

enum class Code {
#define CKPT_CODE(name, fault) name,
  CKPT_CODES(CKPT_CODE)
#undef CKPT_CODE
};

[[nodiscard]] std::string_view code_name(Code code);
[[nodiscard]] Fault fault_of(Code code);

struct Error {
  Code code;
  std::string message;                  // safe to print: control characters from names and paths are escaped
  std::string name;                     // the storage concerned, if there is one
  std::string field;                    // "data", "first-moment" or "second-moment", if there is one
  std::optional<std::uint64_t> offset;  // in the file, where the problem has a place there
  std::string path;                     // the file or folder concerned, if there is one
  std::optional<unsigned> rank;         // that met it, in a job of several ranks
};

// "PATH: Code: message", safe to print.
[[nodiscard]] std::string describe(const Error& error);

}  // namespace ckpt
