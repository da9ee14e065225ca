#include "tests/format/run/run_fixture.h"

namespace ckpt::testing {
namespace {

namespace files = std::filesystem;

TEST_CASE_FIXTURE(RunFixture, "steps are ordered as numbers, and only the newest are kept") {
  start_with({9'900, 10'000, 99'999'999, 100'000'000}, 2);
  CHECK(steps() == Steps{99'999'999, 100'000'000});
  CHECK(must(reopen(1)) == 100'000'000);
  CHECK(steps() == Steps{100'000'000});
}

TEST_CASE_FIXTURE(RunFixture, "a committed step is never rewritten") {
  start_with({10, 20});
  const std::string before = read_file(folder / step_file_name(20));
  CHECK(outcome(commit(20)) == "ok");
  CHECK(outcome(commit(10)) == "ok");
  CHECK(outcome(commit(20, false)) == "StepNotNewer");
  CHECK(outcome(commit(15)) == "StepNotNewer");
  CHECK((read_file(folder / step_file_name(20)) == before));
  CHECK(steps() == Steps{10, 20});
}

TEST_CASE_FIXTURE(RunFixture, "unhealthy steps cost no healthy one, and the first and the newest of them stay") {
  start_with({0, 1, 2}, 2);
  for (const std::uint64_t step : {3, 4, 5}) CHECK(must(commit(step, false)).unhealthy.has_value());
  CHECK(steps() == Steps{1, 2, 3, 5});
  CHECK(read_file(folder / marker_name(5)).find(R"("healthy":false)") != std::string::npos);
  CHECK(must(reopen(1)) == 2);
  CHECK(steps() == Steps{2});
  CHECK(steps("aside") == Steps{3, 5});
  CHECK(read_file(folder / kLogName) == "{\"step\":0}\n{\"step\":1}\n{\"step\":2}\n");
  CHECK(read_file(folder / "aside" / kLogName) == "{\"step\":3}\n{\"step\":4}\n{\"step\":5}\n");
}

TEST_CASE_FIXTURE(RunFixture, "a step that merely cannot be read is neither pruned nor passed over") {
  start_with({1, 2}, 2);
  fail_calls("open", step_file_name(1), 1000, Code::PermissionDenied);
  must(commit(3));
  must(commit(4));
  CHECK(steps() == Steps{1, 3, 4});

  write_file(folder / "DONE_50.0123456789abcdef.tmp", "");
  fail_calls("read_some", step_file_name(4), 1000);
  CHECK(outcome(reopen(1)) == "IoError");
  CHECK(steps() == Steps{1, 3, 4});
  CHECK(files::exists(folder / "DONE_50.0123456789abcdef.tmp"));
}

TEST_CASE_FIXTURE(RunFixture, "a resume finishes the commit of a file that verifies and is its step") {
  start_with({1, 2, 3});
  const std::string marker = read_file(folder / marker_name(3));
  files::remove(folder / marker_name(1));
  files::remove(folder / marker_name(3));
  files::copy_file(folder / step_file_name(2), folder / step_file_name(4));
  CHECK(must(find_latest(fs, folder, whole_verifier(check_health, {}))).chosen->step == 3);
  CHECK(must(reopen()) == 3);
  CHECK(steps() == Steps{1, 2, 3});
  CHECK(read_file(folder / marker_name(3)) == marker);
  CHECK(files::exists(folder / "aside" / step_file_name(4)));
}

TEST_CASE_FIXTURE(RunFixture, "a run whose steps are all unusable is never started afresh") {
  start_with({1, 2});
  write_file(folder / step_file_name(1), "");
  files::remove(folder / step_file_name(2));
  CHECK(outcome(reopen()) == "NoUsableStep");
  CHECK(files::exists(folder / marker_name(2)));
  CHECK(read_file(folder / kLogName) == "{\"step\":1}\n{\"step\":2}\n");
}

TEST_CASE_FIXTURE(RunFixture, "the log is cut after its step, and not at a line that somebody spoiled") {
  start_with({2});
  const std::string kept = "{\"step\":1}\r\nnot json\n{\"step\":2}\n";
  write_file(folder / kLogName, kept + std::string(5, '\0') + "\n{\"step\":3}\n{\"step\":2}\n{\"ste");
  must(reopen());
  CHECK(read_file(folder / kLogName) == kept + "{\"step\":2}\n");
  CHECK(read_file(folder / "aside" / kLogName).ends_with("{\"step\":3}\n{\"step\":2}\n{\"ste"));
}

TEST_CASE_FIXTURE(RunFixture, "the lines that each resume cuts are kept, one crash after another") {
  must(reopen());
  run->log(R"({"step":1,"life":1})");
  must(reopen());
  must(commit(1));
  run->log(R"({"step":2,"life":2})");
  must(reopen());
  must(reopen());
  CHECK(read_file(folder / kLogName) == "{\"step\":1}\n");
  CHECK(read_file(folder / "aside" / kLogName) == "{\"step\":1,\"life\":1}\n{\"step\":2,\"life\":2}\n");
}

TEST_CASE_FIXTURE(RunFixture, "one passing error does not fail a save, and a lasting one leaves older steps whole") {
  start_with({1});
  std::uint64_t step = 1;
  for (const char* call : {"open", "write_some", "sync", "close", "rename"}) {
    for (const char* part : {"step_", "DONE_"}) {
      fail_calls(call, part, 1);
      must(commit(++step));
      CHECK(events.back() == say("retried {}", step));
    }
  }
  fail_calls("resize", "step_", 1000, Code::DiskFull);
  CHECK(outcome(commit(step + 1)) == "DiskFull");
  CHECK(steps().size() == step);
  CHECK(must(list_run(fs, folder)).temporaries.empty());
  CHECK(must(reopen()) == step);
}

TEST_CASE_FIXTURE(RunFixture, "a save whose marker is not durable has failed") {
  start_with({1});
  fail_calls("sync_folder", "run", 1000, Code::IoError, 1);
  CHECK(outcome(commit(2)) == "IoError");
  CHECK_FALSE(files::exists(folder / marker_name(2)));
}

TEST_CASE_FIXTURE(RunFixture, "a second writer is refused until the first is gone") {
  must(reopen());
  CHECK(outcome(RunFolder::open(fs, folder / ".", {})) == "Locked");
  run.reset();
  CHECK(outcome(RunFolder::open(fs, folder, {})) == "ok");
}

TEST_CASE_FIXTURE(RunFixture, "a run keeps to its folder when that is renamed and its name is taken") {
  start_with({1}, 1);
  files::rename(folder, scratch / "moved");
  files::create_directory(folder);
  must(commit(2));
  CHECK(files::is_empty(folder));
  CHECK(steps("../moved") == Steps{2});
  CHECK(outcome(RunFolder::open(fs, scratch / "moved", {})) == "Locked");
}

TEST_CASE_FIXTURE(RunFixture, "a passing error in reading a file's table is not kept") {
  start_with({1});
  const std::unique_ptr<Reader> reader = must(Reader::open(fs, folder / step_file_name(1)));
  fail_calls("read_some", "step_", 1);
  CHECK(outcome(reader->root()) == "IoError");
  CHECK(Sample::at_step(1).equals(*reader));
}

TEST_CASE_FIXTURE(RunFixture, "a mount without rename, fsync or locks is refused at once") {
  must(reopen());
  for (const char* call : {"rename", "sync", "sync_folder", "lock"}) {
    fail_calls(call, "run", 1000);
    CHECK(outcome(reopen()) == "UnfitFileSystem");
  }
}

TEST_CASE_FIXTURE(RunFixture, "each rollback keeps what it takes away in a folder of its own") {
  start_with({1, 2, 3});
  CHECK(outcome(run->rollback(7, {})) == "NoUsableStep");
  CHECK(must(run->rollback(3, {})) == std::nullopt);
  CHECK(must(run->rollback(1, {})) == folder / "aside" / "rollback_0001");
  CHECK(must(reopen()) == 1);
  must(commit(2));
  must(run->rollback(1, {}));
  CHECK(steps() == Steps{1});
  CHECK(steps("aside/rollback_0001") == Steps{2, 3});
  CHECK(steps("aside/rollback_0002") == Steps{2});
  CHECK(read_file(folder / "aside" / "rollback_0001" / kLogName) == "{\"step\":2}\n{\"step\":3}\n");
}

TEST_CASE_FIXTURE(RunFixture, "a rollback to step 0 starts the run over, also if it was cut short") {
  start_with({1, 2});
  fail_calls("rename", step_file_name(2), 1);
  CHECK(outcome(run->rollback(0, {})) == "IoError");
  must(reopen());
  CHECK(steps().empty());
  CHECK(steps("aside/rollback_0001") == Steps{1, 2});
  CHECK(must(run->rollback(0, {})) == std::nullopt);
  must(reopen());
  must(commit(1));
}

TEST_CASE_FIXTURE(RunFixture, "a rollback that was cut short holds for readers, and a resume finishes it") {
  start_with({1, 2, 3});
  fail_calls("rename", step_file_name(3), 1);
  CHECK(outcome(run->rollback(1, {})) == "IoError");
  CHECK(must(find_latest(fs, folder, whole_verifier(check_health, {}))).chosen->step == 1);
  CHECK(must(reopen()) == 1);
  CHECK(steps("aside/rollback_0001") == Steps{2, 3});
  CHECK_FALSE(files::exists(folder / kIntentName));
}

TEST_CASE_FIXTURE(RunFixture, "a reader whose step is pruned under it lists the folder again") {
  start_with({1}, 1);
  HookedFileSystem reader;
  std::uint64_t newest = 1;
  reader.hook = [&](std::string_view call, const Path& path) {
    const bool overtaken = call == "open" && path.filename() == (newest == 1 ? marker_name(1) : step_file_name(2));
    if (overtaken) must(commit(++newest));
    return Status();
  };
  CHECK(must(find_latest(reader, folder, whole_verifier(check_health, {}))).chosen->step == 3);
}

}  // namespace
}  // namespace ckpt::testing
