"""ckpt's Trainer beside the usual one: each option of docs/transformers.md, with real kills."""

import functools
import json
import multiprocessing
import os
import shutil
import signal
import warnings

import pytest
from support import cli
from support.jobs import launched, refusal
from support.package import ckpt
from support.runs import step_file, steps

torch = cli.need_module("torch")
transformers = cli.need_module("transformers")
import ckpt.transformers  # noqa: E402, F811
from support.frameworks import Stream, assert_survives, bits, die, shard_on_cpus  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
slow = pytest.mark.slow

LlamaForCausalLM = transformers.LlamaForCausalLM  # imported once, before the forks
IS_4 = transformers.__version__.startswith("4.")
KILLS = (3, 5, 8, 11)  # an epoch has five steps


def llama(**options):
    transformers.set_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1} | options
    return LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, attention_dropout=0.2, **sizes))


def rows_of(count=20, seed=0):
    tokens = torch.randint(3, 50, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def masking(rows):
    """It draws, as the collator of a masked language model does."""
    batch = transformers.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)}


class Watch(transformers.TrainerCallback):
    def __init__(self, kill=None, how=die):
        self.kill, self.how, self.steps = kill, how, 0

    def on_step_begin(self, args, state, control, **_):
        self.steps += 1
        if state.global_step == self.kill and args.process_index == args.world_size - 1:
            self.how()

    def on_epoch_begin(self, args, state, control, **_):
        torch.rand(1)

    on_epoch_end = on_save = on_epoch_begin


def trainer_of(ours, folder, kill=None, *, base=transformers.Trainer, given=dict, arguments=None, **options):
    """`given` makes the Trainer's own arguments, and the other options are those of its TrainingArguments."""
    usual = {"per_device_train_batch_size": 4, "max_steps": 13, "save_steps": 1, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_steps": 1}
    settings = (arguments or transformers.TrainingArguments)(str(folder), **usual | quiet | options)
    parts = {"train_dataset": rows_of(), "eval_dataset": rows_of(4, 1), "data_collator": masking} | given()
    parts |= {} if parts.keys() & {"model", "model_init"} else {"model": llama()}
    trainer = (type("Mine", (ckpt.transformers.Trainer, base), {}) if ours else base)(args=settings, **parts)
    assert settings.world_size == int(os.environ.get("WORLD_SIZE", 1))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(watch := Watch(kill))
    trainer.watch = watch
    return trainer


def end_of(trainer):
    state = trainer.state
    numbers = [{key: line[key] for key in line.keys() & {"step", "loss", "eval_loss"}} for line in state.log_history]
    numbers = [line for line in numbers if len(line) > 1]
    return bits([trainer.model.state_dict(), state.global_step, state.best_metric, state.best_global_step, numbers])


def script(ours, folder, kill, **options):
    trainer = trainer_of(ours, folder, kill, **options)
    trainer.train()
    return trainer.watch.steps, end_of(trainer)


def lora(adapters=("default",), base=llama, r=2):
    import peft

    config = functools.partial(peft.LoraConfig, r=r, lora_dropout=0.1, target_modules=["v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(base(), config(), adapters[0])
    for name in adapters[1:]:
        model.add_adapter(name, config())
    model.set_adapter(adapters[0])
    return {"model": model}


def scored():
    """The best score is that of an early step."""

    class Score(transformers.Trainer):
        def evaluate(self, *args, **options):
            self.compute_metrics = lambda _: {"score": -abs(self.state.global_step - 3.9)}
            return super().evaluate(*args, **options)

    return {"base": Score, "metric_for_best_model": "score", "eval_strategy": "steps", "eval_steps": 1}


def early_stopping():
    return {"callbacks": [transformers.EarlyStoppingCallback(patience) for patience in (9, 6)]}


def own_optimizer():
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4))}


def word_tokenizer():
    tokenizers = cli.need_module("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(50)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="1", mask_token="0")


def seeded_collator():
    """It makes its generator at the first batch, and only in a process of this name or in a worker."""
    multiprocessing.current_process().name = "MainProcess"
    rows = [{"input_ids": row["input_ids"]} for row in rows_of()]
    collator = transformers.DataCollatorForLanguageModeling(word_tokenizer(), mlm_probability=0.5, seed=5)
    return {"train_dataset": rows, "eval_dataset": rows[:4], "data_collator": collator}


def resampling():
    class Rows(torch.utils.data.Dataset, transformers.TrainerCallback):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.rows[index]

        def on_epoch_begin(self, *_, **__):
            self.rows = rows_of(seed=int(torch.randint(999, ())))

    return {"train_dataset": (rows := Rows()), "callbacks": [rows]}


BY_EPOCH = {"save_strategy": "epoch", "eval_strategy": "epoch", "logging_strategy": "epoch"}
WORKERS = {"dataloader_num_workers": 2, "eval_strategy": "steps", "eval_steps": 2}
OPTIONS = {
    "save_steps": {"save_steps": 5, "eval_strategy": "epoch", "save_total_limit": 1},
    "load_best_model_at_end": scored() | {"load_best_model_at_end": True, "save_total_limit": 1},
    "best step is not saved": scored() | {"load_best_model_at_end": True, "save_total_limit": 1, "save_steps": 3},
    "save_strategy=epoch": BY_EPOCH | {"max_steps": -1, "load_best_model_at_end": True},
    "save_strategy=best": scored() | {"save_strategy": "best", "save_total_limit": 1},
    "save_only_model": scored() | {"save_only_model": True, "load_best_model_at_end": True, "save_total_limit": 2},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2},
    "group_by_length": {"group_by_length": True} if IS_4 else {"train_sampling_strategy": "group_by_length"},
    "dataloader_num_workers": WORKERS,
    "dataloader_persistent_workers": WORKERS | {"dataloader_persistent_workers": True},
    "dataloader_drop_last": {"dataloader_drop_last": True, "per_device_train_batch_size": 3, "data_seed": 7},
    "accelerator_config": {"accelerator_config": {"use_seedable_sampler": False, "dispatch_batches": True}},
    "stream": {"given": lambda: {"train_dataset": Stream(rows_of())}},
    "eval_on_start": {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 4},
    "early stopping": scored() | {"given": early_stopping, "save_steps": 3},
    "restore_callback_states_from_checkpoint": scored()
    | {"given": early_stopping, "restore_callback_states_from_checkpoint": True},
    "reduce_lr_on_plateau": scored()
    | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 1, "mode": "max"}},
    "bf16": {"bf16": True, "neftune_noise_alpha": 5},
    "torch_compile": {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 6},
    "a collator's seed": {"given": seeded_collator, "eval_strategy": "epoch"},
    "a collator's seed, in workers": {"given": seeded_collator, "dataloader_num_workers": 2},
    "a callback resamples": {"given": resampling},
    "optimizers": {"given": own_optimizer},
    "model_init": {"given": lambda: {"model_init": lambda: llama()}},
    "PEFT": scored() | {"given": lora, "load_best_model_at_end": True},
    "PEFT, several adapters": {"given": lambda: lora(("first", "second"))},
    "Seq2SeqTrainer": {"base": transformers.Seq2SeqTrainer, "arguments": transformers.Seq2SeqTrainingArguments},
}
if not IS_4:
    OPTIONS["batch_rebalance"] = {"train_sampling_strategy": "batch_rebalance"}
    OPTIONS["enable_jit_checkpoint"] = {"enable_jit_checkpoint": True}
QUICK = ("save_steps", "load_best_model_at_end")


@pytest.mark.parametrize("option", [pytest.param(name, marks=() if name in QUICK else slow) for name in OPTIONS])
def test_a_killed_training_ends_as_the_usual_trainers_whole_one(tmp_path, option):
    if "PEFT" in option:
        cli.need_module("peft").LoraConfig()  # imported before the forks
    kills = KILLS[:1] if option == "torch_compile" else KILLS[:3] if "given" in OPTIONS[option] else KILLS
    assert_survives(functools.partial(script, **OPTIONS[option]), tmp_path, kills)
    lines = [json.loads(line) for line in (tmp_path / "ours/log.jsonl").read_text().splitlines()]
    usual = max((tmp_path / "plain").glob("checkpoint-*"), key=lambda path: int(path.name[11:]))
    history = json.loads((usual / "trainer_state.json").read_text())["log_history"]
    losses = [[(line["step"], line["loss"]) for line in log if "loss" in line] for log in (lines, history)]
    assert losses[1] and losses[0][: len(losses[1])] == losses[1]
    assert {path.name for path in (tmp_path / "ours").iterdir() if path.is_dir()} <= {"aside", "_best"}


@slow
@pytest.mark.parametrize("option", ["load_best_model_at_end", "group_by_length", "save_only_model", "stream"])
def test_so_does_one_of_two_ranks(tmp_path, option):
    assert_survives(functools.partial(script, **OPTIONS[option], per_device_train_batch_size=2), tmp_path, (3, 8), 2)


def sharded_script(ours, folder, kill):
    class Sharding(scored()["base"]):
        def create_accelerator_and_postprocess(self):
            shard_on_cpus(auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT")
            super().create_accelerator_and_postprocess()

    options = OPTIONS["load_best_model_at_end"] | {"base": Sharding, "per_device_train_batch_size": 2}
    trainer = trainer_of(ours, folder, kill, **options)
    trainer.train()
    assert trainer.is_fsdp_enabled and all(hasattr(one, "full_tensor") for one in trainer.model.state_dict().values())
    return trainer.watch.steps, end_of(trainer)


@slow
def test_so_does_one_under_fsdp(tmp_path):
    assert_survives(sharded_script, tmp_path, (3, 8), 2)


@slow
def test_so_does_a_lora_on_a_4_bit_base(tmp_path):
    cli.need_module("bitsandbytes")
    cli.need_module("peft")
    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    base = functools.partial(
        LlamaForCausalLM.from_pretrained, tmp_path / "base", quantization_config=four_bits, device_map="cpu"
    )

    def given():
        transformers.set_seed(0)
        return lora(base=base, r=64)  # large enough for moments of 8 bits

    assert_survives(functools.partial(script, given=given, optim="adamw_8bit"), tmp_path, (3, 8))
    assert "frozen=False" in refusal(ckpt.save, tmp_path / "a.ckpt", given()["model"]).message
    assert not [name for name in ckpt.open(tmp_path / "ours") if name.endswith("base_layer.weight")]


@slow
def test_so_does_trls_trainer_through_the_mixin(tmp_path):
    if IS_4:
        pytest.skip("TRL needs transformers 5")
    trl, datasets, tokenizer = cli.need_module("trl"), cli.need_module("datasets"), word_tokenizer()
    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows_of()])
    given = {"train_dataset": rows, "eval_dataset": None, "data_collator": None, "processing_class": tokenizer}
    options = {"base": trl.SFTTrainer, "arguments": trl.SFTConfig, "given": given.copy, "bf16": False}
    assert_survives(functools.partial(script, **options), tmp_path, (3, 8))
    assert (tmp_path / "ours/README.md").exists()


class Counting(transformers.Trainer):
    """It keeps a file of its own in each checkpoint, as TRL's GRPOTrainer does."""

    count = 0

    def compute_loss(self, *args, **options):
        self.count += 1
        return super().compute_loss(*args, **options) * (1 + self.count % 3)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        with open(f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}/count", "w") as file:
            file.write(str(self.count))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            with open(f"{checkpoint}/count") as file:
                self.count = int(file.read())


@slow
def test_a_subclasss_own_files_come_back(tmp_path):
    assert_survives(functools.partial(script, base=Counting), tmp_path, (4,))


def short_of_memory(ours, folder, kill):
    def run_out(_, inputs):
        if trainer.state.global_step == 4 and len(inputs[0]) == 4:
            raise RuntimeError("CUDA out of memory.")

    warnings.filterwarnings("ignore", "Rolled back")
    trainer = trainer_of(ours, folder, kill, auto_find_batch_size=True)
    trainer.model.model.embed_tokens.register_forward_pre_hook(run_out)
    trainer.train()
    return trainer.watch.steps, end_of(trainer)


@slow
def test_so_does_one_that_finds_its_batch_size(tmp_path):
    assert_survives(short_of_memory, tmp_path, (3, 6, 9))
    assert steps(tmp_path / "ours/aside/rollback_0001") == [1, 2, 3, 4]


def search(ours, folder, kill, rates=(1e-3, 1e-1)):
    warnings.filterwarnings("ignore", "Rolled back")
    losses = []

    def model_init(trial):
        if trial:
            trainer.watch.kill = kill if trial.number == 1 else None
        return llama()

    trainer = trainer_of(ours, folder, given=lambda: {"model_init": model_init}, max_steps=7)
    best = trainer.hyperparameter_search(
        hp_space=lambda trial: {"learning_rate": rates[trial.number]},
        compute_objective=lambda metrics: losses.append(metrics["eval_loss"]) or losses[-1],
        n_trials=2,
        backend="optuna",
    )
    return trainer.watch.steps, (losses, best.run_id)


@slow
def test_a_search_resumes_each_trial_unless_it_has_drawn_other_values(tmp_path):
    cli.need_module("optuna")
    assert_survives(search, tmp_path, (4,))
    other = functools.partial(search, rates=(1e-3, 1e-2))
    assert launched(1, other, True, tmp_path / "ours", None) == (7, launched(1, other, False, tmp_path, None)[1])


def twice(ours, folder, kill):
    trainer = trainer_of(ours, folder, max_steps=6)
    trainer.train()
    trainer.watch.kill = kill
    trainer.train()
    return trainer.watch.steps, end_of(trainer)


@slow
def test_a_trainer_that_is_called_twice_trains_twice(tmp_path):
    assert_survives(twice, tmp_path, (3,))


def terminated(folder, step):
    trainer = trainer_of(True, folder, step, save_steps=100, eval_strategy="epoch")
    trainer.watch.how = lambda: os.kill(os.getpid(), signal.SIGTERM)
    step = trainer.train().global_step
    for going_on in (trainer.train, trainer.push_to_hub):
        with pytest.raises(SystemExit, match="143"):
            going_on()
    return step


@slow
def test_sigterm_saves_the_step_and_ends_the_training(tmp_path):
    assert [launched(1, terminated, tmp_path / "ours", step) for step in (2, 4, 6)] == [3, 5, 7]
    assert steps(tmp_path / "ours") == [3, 5, 7]
    whole = functools.partial(script, save_steps=100, eval_strategy="epoch")
    assert launched(1, whole, True, tmp_path / "ours", None) == (6, launched(1, whole, False, tmp_path, None)[1])


def test_the_best_step_stays_and_a_damaged_one_is_passed_over(tmp_path):
    options = scored() | {"save_total_limit": 2, "max_steps": 8}
    expected = script(True, tmp_path, None, **options)[1]
    assert steps(tmp_path) == [4, 7, 8] and ckpt.open(tmp_path, step="best").step == 4
    cli.flip(step_file(tmp_path, 8), -1)
    trainer = trainer_of(True, tmp_path, **options)
    trainer.train()
    assert (trainer.watch.steps, end_of(trainer)) == (1, expected)
    assert trainer.state.best_model_checkpoint == str(step_file(tmp_path, 4))


@slow
def test_with_save_only_model_no_optimizer_is_left_at_the_end(tmp_path):
    script(True, tmp_path, None, save_only_model=True, max_steps=2)
    assert [cli.inspect(path)["optimizers"] for path in tmp_path.rglob("*.ckpt")] == [[], []]
    assert "no optimizer" in refusal(trainer_of(True, tmp_path, save_only_model=True).train).message


@slow
@pytest.mark.parametrize("model", [dict, lora])
def test_the_usual_trainers_folder_is_taken_over_at_its_newest_whole_checkpoint(tmp_path, model):
    def given():  # their checkpoint does not tell what was drawn for the batch that was fetched ahead
        return model() | {"data_collator": None}

    run = functools.partial(script, given=given, save_steps=2)
    expected = run(False, tmp_path, None)[1]
    os.remove(tmp_path / "checkpoint-13/trainer_state.json")
    os.truncate(tmp_path / "checkpoint-12/optimizer.pt", 999)
    os.truncate(next((tmp_path / "checkpoint-10").glob("*.safetensors")), 999)
    os.remove(tmp_path / "checkpoint-8/scheduler.pt")
    before = sorted(tmp_path.glob("checkpoint-*/*"))
    usual = trainer_of(False, tmp_path / "usual", given=given, save_steps=2)
    usual.train(str(tmp_path / "checkpoint-6"))
    with pytest.warns(ckpt.CheckpointWarning, match="Skipped checkpoint-"):
        count, outcome = run(True, tmp_path, None)
    assert (count, outcome[1]) == (7, expected[1])
    assert outcome[0] == end_of(usual)[0]
    assert sorted(tmp_path.glob("checkpoint-*/*")) == before

    for folder in (tmp_path / f"checkpoint-{step}" for step in (2, 4, 6)):
        shutil.rmtree(folder)
    shutil.copytree(tmp_path / "checkpoint-12", tmp_path / "other/checkpoint-12")
    assert refusal(trainer_of(True, tmp_path / "other", given=given).train).code == "NoUsableStep"


def from_another(ours, folder, kill, start):
    trainer = trainer_of(ours, folder, kill)
    trainer.train(resume_from_checkpoint=start if ours else None)
    return trainer.watch.steps, end_of(trainer)


@slow
def test_resume_from_checkpoint_names_the_start_of_a_run_without_steps(tmp_path):
    launched(1, script, True, tmp_path / "first", 7)
    assert_survives(functools.partial(from_another, start=str(step_file(tmp_path / "first", 3))), tmp_path, (9,))
    assert steps(tmp_path / "ours")[0] == 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"per_device_train_batch_size": 2}, "per_device_train_batch_size was 4"),
        ({"learning_rate": 0.5}, "learning_rate was 0.01"),
        ({"given": lambda: {"train_dataset": rows_of(seed=5)}}, "train_dataset"),
        ({"dataloader_drop_last": True}, "another order"),
        ({"warmup_steps": 3}, "warmup_steps was 0"),
        ({"given": lambda: {"model": llama(rms_norm_eps=0.5)}}, "config.rms_norm_eps"),
        *([] if IS_4 else [({"dataloader_in_order": False, "dataloader_num_workers": 2}, "in_order")]),
    ],
)
def test_another_training_in_the_same_folder_is_refused(tmp_path, change, words):
    script(True, tmp_path, None, max_steps=2)
    assert words in refusal(trainer_of(True, tmp_path, **change).train).message
    assert steps(tmp_path) == [1, 2]


@slow
def test_with_ignore_data_skip_a_run_goes_on_with_other_data_and_other_ranks(tmp_path):
    launched(2, functools.partial(script, max_steps=2), True, tmp_path, None)
    with pytest.warns(ckpt.CheckpointWarning, match="derived anew"):
        assert script(True, tmp_path, None, per_device_train_batch_size=2, ignore_data_skip=True)[0] == 11


def test_a_version_that_is_not_known_is_refused(tmp_path, monkeypatch):
    trainer = trainer_of(True, tmp_path)
    with monkeypatch.context() as patches:
        patches.setattr(ckpt.transformers.transformers, "__version__", "4.46.3")
        assert refusal(trainer.train).code == "Unsupported"
    monkeypatch.delattr(transformers.Trainer, "_save_checkpoint")
    assert "_save_checkpoint" in refusal(trainer.train).message


def pushing(ours, folder, kill, strategy):
    """The Hub is a mock that reads what each upload would send, by huggingface_hub's own filter."""
    import concurrent.futures
    import pathlib
    import types

    from huggingface_hub.utils import filter_repo_objects

    hub = pathlib.Path(f"{folder}-hub")

    def upload_folder(folder_path, path_in_repo="", ignore_patterns=None, **_):
        names = [str(path.relative_to(folder_path)) for path in pathlib.Path(folder_path).rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
            (hub / path_in_repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(pathlib.Path(folder_path, name), hub / path_in_repo / name)
        (done := concurrent.futures.Future()).set_result(None)
        return done

    def create_repo(name, **_):
        return types.SimpleNamespace(repo_id=name)

    api = types.SimpleNamespace(upload_folder=upload_folder, create_repo=create_repo)
    vars(transformers.trainer).update(vars(api) if IS_4 else {"hf_api": lambda: api})
    os.environ["HF_HUB_OFFLINE"] = "1"
    options = {"push_to_hub": True, "hub_strategy": strategy, "hub_model_id": "a/b", "save_steps": 4}
    trainer = trainer_of(ours, folder, kill, **options)
    trainer.train()
    if ours:
        cli.ckpt("rollback", folder, trainer.state.global_step)  # which leaves its record
    trainer.push_to_hub()
    files = {str(path.relative_to(hub)): path for path in hub.rglob("*") if path.is_file()}
    weights = {name: path.read_bytes() for name, path in files.items() if name.endswith(".safetensors")}
    return trainer.watch.steps, (sorted(files), weights)


@slow
@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint", "all_checkpoints"])
def test_the_hub_gets_what_it_gets_from_the_usual_trainer(tmp_path, strategy):
    names, _ = assert_survives(functools.partial(pushing, strategy=strategy), tmp_path, (6,))
    assert "model.safetensors" in names and not (tmp_path / "ours/_staging").exists()


@slow
def test_without_a_save_strategy_nothing_is_saved(tmp_path):
    run = functools.partial(script, save_strategy="no")
    assert launched(1, run, True, tmp_path / "ours", 4) is None
    assert launched(1, run, True, tmp_path / "ours", None) == launched(1, run, False, tmp_path, None)
    assert steps(tmp_path / "ours") == []


def unshared(folder):
    messages = [refusal(trainer_of(True, folder, save_on_each_node=True).train).message]
    trainer = trainer_of(True, folder)
    shard_on_cpus()
    trainer.accelerator.state.fsdp_plugin.fsdp_version = 1
    return [*messages, refusal(trainer.train).message]


@slow
def test_a_disk_for_each_node_and_fsdp1_are_refused(tmp_path):
    first, second = launched(2, unshared, tmp_path)
    assert "save_on_each_node" in first and "FSDP1" in second


@slow
def test_so_does_one_of_three_ranks_whose_sums_depend_on_the_buckets(tmp_path):
    assert_survives(
        functools.partial(script, per_device_train_batch_size=2, ddp_find_unused_parameters=False), tmp_path, (1, 6), 3
    )


def as_scripts_end(ours, folder, kill):
    class Mine(ckpt.transformers.Trainer if ours else transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True)

    class Notes(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (folder / f"checkpoint-{state.global_step}/notes").write_text("kept")

    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = trainer_of(False, folder, kill, base=Mine, given=lambda: {"callbacks": [Notes()]}, **options)
    loss = trainer.train().training_loss
    best = LlamaForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert (folder / f"checkpoint-{trainer.state.best_global_step}/notes").exists()
    return trainer.watch.steps, [bits(best.state_dict()), round(loss, 3)]


@slow
def test_a_script_finds_its_loader_its_callbacks_files_its_mean_loss_and_its_best_model(tmp_path):
    assert_survives(as_scripts_end, tmp_path, (7,))
