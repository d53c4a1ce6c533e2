"""Tensor, context and expert parallelism give what one process gives, together with every other feature."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness.models.gpt import GPT
from harness.models.vit import ViT
from torch import nn
from torch.utils.data import default_collate

import harness
from harness.optim.muon import Muon
from tests.parallel import cases
from tests.parallel.cases import EXPERTS, MODELS, Texts, UsersModel, assert_trains_as_one_process, published
from tests.running import assert_close, on_ranks

TP, CP, EP = {"tp_size": 2}, {"cp_size": 2}, {"ep_size": 2}
MESHES = {"tp": TP, "cp": CP, "tp-cp": TP | CP, "ep": EP, "tp-ep": TP | EP, "cp-ep": CP | EP}
HYBRID = {"sharding": "hybrid", "shard_size": 2}
RECOMPUTED = {"activation_checkpointing": True}
MOE = MODELS["qwen3_moe"]


def on_4(function, *args, **settings):
    return on_ranks(4, lambda: function(*args, **settings) and None)


def check(model, engine, **settings):
    on_4(assert_trains_as_one_process, model, engine, **settings)


@pytest.mark.usually("gpt-tp-cp", "qwen3-tp", "qwen3_moe-tp-ep")
@pytest.mark.parametrize(
    ("model", "mesh"), [(model, mesh) for model in MODELS for mesh in MESHES if "moe" in model or "ep" not in mesh]
)
def test_each_mesh_of_four_ranks(model, mesh):
    check(MODELS[model], MESHES[mesh])


VARIANTS = {
    "hybrid-tp": (MODELS["llama"], TP | HYBRID),
    "hybrid-cp": (MODELS["llama"], CP | HYBRID),
    "hybrid-ep": (MOE, EP | HYBRID),
    "all-experts-apart": (MOE, {"ep_size": 4}),
    "shared-key-value-heads": (MODELS["llama"], {"tp_size": 4}),
    "repeated-key-value-heads": (MODELS["llama"], {"cp_size": 4}),
    "recomputed": (MOE, TP | CP | EP | RECOMPUTED),
    "kept-matmuls": (MODELS["gpt"], TP | CP | RECOMPUTED | {"keep_matmuls": True}),
    "offloaded": (MOE, TP | CP | EP | {"cpu_offload": True, "offload_activations": True, "sharding": "grad_op"}),
    "offloaded-recomputed": (MODELS["gpt"], TP | CP | RECOMPUTED | {"offload_activations": True}),
    "one-unit": (MODELS["llama"], TP | CP | {"wrap": []}),
    "sliding-window": (partial(published, "mistral", sliding_window=3), CP | RECOMPUTED),
    "capped-logits": (partial(published, "gemma2", final_logit_softcapping=2.0, sliding_window=4), TP | CP),
    "shared-expert": (partial(published, "qwen2_moe", shared_expert_intermediate_size=16, **EXPERTS), TP | EP),
    "users-plan": (UsersModel, TP | {"tp_plan": UsersModel.PLAN}),
    "users-plan-recomputed": (UsersModel, TP | RECOMPUTED | {"tp_plan": UsersModel.PLAN}),
    **{f"cp-on-{name}": (MODELS["llama"], CP | {"name": name}) for name in ("fairscale", "fsdp1", "ddp")},
    "cp-on-demand": (MODELS["gpt"], CP | RECOMPUTED | {"schedule": "on_demand", "offload_activations": True}),
}


@pytest.mark.usually("recomputed", "shared-key-value-heads", "users-plan", "cp-on-fairscale", "offloaded-recomputed")
@pytest.mark.parametrize("variant", VARIANTS)
def test_with_the_other_options(variant):
    check(*VARIANTS[variant])


@pytest.mark.usually("tp-ep")
@pytest.mark.parametrize("mesh", ["tp-cp", "tp-ep", "cp-ep"])
def test_in_a_script_whose_parameters_are_watched(mesh):
    check(MOE, MESHES[mesh] | RECOMPUTED, in_script=True, init={"mode": "meta"})


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model", "mesh"), [("gpt", "tp-cp"), ("llama", "tp-cp"), ("qwen3_moe", "ep")])
def test_compiled(model, mesh):
    def run():
        torch.compile = partial(torch.compile, backend="aot_eager")
        assert_trains_as_one_process(MODELS[model], MESHES[mesh] | RECOMPUTED | {"compile": True})

    on_ranks(4, run, timeout_s=300)


@pytest.mark.exhaustive
def test_sequences_too_short_to_divide_and_a_group_of_three():
    check(MODELS["llama"], TP | CP, data=Texts(length=3))
    model = partial(published, "llama", hidden_size=24, num_attention_heads=6, num_key_value_heads=3)
    for engine in ({"tp_size": 3}, {"cp_size": 3}):
        on_ranks(3, lambda engine=engine: assert_trains_as_one_process(model, engine) and None)


class Packed(Texts):
    """Two documents in each row, which differ in where the second begins."""

    def __getitem__(self, index):
        cut = 2 + index % 7
        positions = torch.cat([torch.arange(cut), torch.arange(11 - cut)])
        return {"input_ids": self.inputs[index], "position_ids": positions}, self.labels[index]


def test_packed_documents_stay_apart():
    def loss_of_documents(model, samples):
        total = 0
        for inputs, labels in samples:
            cut = int(inputs["position_ids"][1:].argmin()) + 1
            logits = [model(tokens[None]).logits[0] for tokens in inputs["input_ids"].tensor_split([cut])]
            total += F.cross_entropy(torch.cat(logits), labels, reduction="sum")
        return total / sum(int((labels != -100).sum()) for _, labels in samples)

    check(MODELS["llama"], CP | RECOMPUTED, data=Packed(), loss_of=loss_of_documents)


@pytest.mark.exhaustive
def test_label_smoothing_and_accuracy_over_a_divided_vocabulary():
    def run():
        task = {"_target_": "harness.tasks.causal_lm.CausalLM", "label_smoothing": 0.1}
        smoothed = partial(cases.plain_loss, label_smoothing=0.1)
        job = assert_trains_as_one_process(MODELS["gpt"], TP | CP, task=task, loss_of=smoothed)
        data, twin = Texts(), cases.plain_twin(MODELS["gpt"], job)
        hits = (twin(data.inputs).argmax(-1) == data.labels).sum() / (data.labels != -100).sum()
        assert job.validate(data)["val/accuracy"] == pytest.approx(float(hits))
        torch.testing.assert_close(job.predict(data.inputs), twin(data.inputs))

    on_ranks(4, run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["tp", "tp-cp"])
def test_the_vision_transformer(mesh):
    generator = torch.Generator().manual_seed(0)
    data = [(torch.randn(3, 6, 6, generator=generator), torch.tensor(index % 3)) for index in range(12)]
    check(partial(ViT, 3, 6, 2, 2, 16, 4), MESHES[mesh], data=data, task="classification")


@pytest.mark.usually("qwen3_moe-tp-ep")
@pytest.mark.parametrize(("model", "mesh"), [("gpt", "tp"), ("qwen3_moe", "tp-ep")])
def test_muon_and_the_moving_average_equal_those_of_one_rank(model, mesh):
    def run(engine):
        job = cases.trainer(
            MODELS[model], engine, optimizer=partial(Muon, lr=0.01, eps=1e-3), trainer={"ema_decay": 0.5}
        )
        cases.train_to(job, 3)
        plain = job.state_dict()
        with job.evaluating():
            return plain, job.state_dict()

    for actual, expected in zip(on_ranks(4, run, MESHES[mesh])[0], on_ranks(1, run, {"name": "ddp"})[0], strict=True):
        assert_close(actual, expected, 2e-5)


@pytest.mark.usually("fp16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(precision):
    def run():
        job = cases.trainer(MODELS["qwen3"], TP | CP, precision={"name": precision, "init_scale": 2.0**8})
        expected = cases.plain_steps(cases.plain_twin(MODELS["qwen3"], job), 2)
        actual = [value for step in cases.train_to(job, 2) for value in (step.loss, step.grad_norm)]
        assert actual == pytest.approx(expected, rel=5e-2 if precision == "bf16" else 5e-3)

    on_ranks(4, run)


@pytest.mark.usually("tp-ep")
@pytest.mark.parametrize("mesh", ["ep", "tp-ep", "cp-ep"])
def test_the_balancing_loss_sees_all_tokens_of_a_micro_batch_and_the_load_is_logged(mesh):
    model = partial(published, "qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5, **EXPERTS)
    data = Texts(8)
    data.labels = data.inputs.roll(-1, 1)  # Each sample then has the same weight.

    def run():
        limits = {"batch_size": 4, "micro_batch_size": 1, "log_every": 1}
        job = cases.trainer(model, MESHES[mesh], trainer=limits)
        twin, loss, counts = cases.plain_twin(model, job), 0, 0
        for inputs, labels in map(data.__getitem__, range(4)):
            output = twin(inputs[None])
            loss += (F.cross_entropy(output.logits[0], labels) + 0.5 * output.aux_loss) / 4
            counts += torch.stack(
                [logits.topk(2).indices.flatten().bincount(minlength=4) for logits in output.router_logits]
            )
        loss.backward()
        [stats] = cases.train_to(job, 1, data)
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 1)
        assert (stats.loss, stats.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        load = counts / counts.float().mean()
        logged = [job.metrics[f"train/expert_load_{name}"] for name in ("max", "min", "rank_max")]
        assert logged == pytest.approx(torch.stack([load.max(), load.min(), load.view(2, 2, 2).mean(2).max()]).tolist())

    on_ranks(4, run)


def test_ranks_whose_experts_get_no_token():
    def model():
        built = published("qwen3_moe", **EXPERTS | {"num_experts_per_tok": 1})
        for layer in built.model.layers:  # With equal scores, every token goes to one and the same expert.
            nn.init.zeros_(layer.mlp.gate.weight).requires_grad_(False)
        return built

    def run():
        job = assert_trains_as_one_process(model, {"ep_size": 4}, trainer={"log_every": 1})
        assert (job.metrics["train/expert_load_min"], job.metrics["train/expert_load_max"]) == (0, 4)

    on_ranks(4, run)


@pytest.mark.usually("gpt", "users")
@pytest.mark.parametrize("model", ["gpt", "gpt-recomputed", "users"])
def test_peers_agree_on_the_masks_of_whole_tensors_and_differ_in_those_of_parts(model):
    def run():
        if model == "users":
            job = cases.trainer(partial(UsersModel, 0.5), TP | {"tp_plan": UsersModel.PLAN})
            layer = job.model.blocks[0].dropout
        else:
            job = cases.trainer(partial(MODELS["gpt"], dropout=0.5), TP | (RECOMPUTED if "-" in model else {}))
            layer = job.model.blocks[0].dropout
        masks, outputs = [], []
        layer.register_forward_hook(lambda module, _, output: masks.append(output == 0) if module.training else None)
        job.model.register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
        stats = cases.train_to(job, 2, Texts(length=12))
        return masks, outputs[-1], [step.grad_norm for step in stats]

    (masks, output, _), (peers_masks, peers_output, _) = on_ranks(2, run)
    assert torch.equal(output, peers_output)
    same = [torch.equal(own, other) for own, other in zip(masks[-2:], peers_masks[-2:], strict=True)]
    assert same == ([True, False] if model == "users" else [False, False])
    if "recomputed" in model:  # Each micro-batch draws two masks, and its recomputation draws the first again.
        assert any(torch.equal(masks[-1], earlier) for earlier in masks[-4:-1])


class DropsByAFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(64, 8), nn.Linear(8, 32), nn.Linear(32, 64)

    def forward(self, tokens):
        return self.down(F.dropout(self.up(self.embed(tokens)), 0.5, self.training))


def test_peers_differ_in_the_masks_of_a_dropout_that_is_no_module():
    def run():
        job = cases.trainer(DropsByAFunction, TP | {"tp_plan": {"up": "colwise", "down": "rowwise"}})
        masks = []
        job.model.down.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[0] == 0))
        cases.train_to(job, 2)
        return masks[-1]

    own, peers = on_ranks(2, run)
    assert 0.4 < (own != peers).float().mean() < 0.6


def test_a_recomputation_draws_the_masks_of_the_forward_under_a_users_plan():
    def run():
        results = []
        for options in ({}, RECOMPUTED):
            job = cases.trainer(partial(UsersModel, 0.5), TP | {"tp_plan": UsersModel.PLAN} | options)
            results.append([step.grad_norm for step in cases.train_to(job, 2)])
        return results

    plain, recomputed = on_ranks(2, run)[0]
    assert recomputed == pytest.approx(plain, rel=1e-5)


@pytest.mark.exhaustive
def test_a_vocabulary_too_small_to_divide_and_a_plan_that_leaves_the_heads_whole():
    few_words = Texts()
    few_words.inputs, few_words.labels = few_words.inputs % 5, few_words.inputs * 2 % 5
    check(partial(GPT, 5, 16, 2, 16, 4), {"tp_size": 4}, data=few_words)
    two_heads = partial(cases.published, "llama", num_attention_heads=2)
    plan = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
    check(two_heads, {"tp_size": 2, "cp_size": 2, "tp_plan": plan})


class Contrastive:
    def loss(self, model, batch):
        rows = harness.all_gather(model(batch[0]).mean(1))
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


@pytest.mark.exhaustive
def test_a_loss_over_the_global_batch_sees_each_sample_once():
    def run():
        job = cases.trainer(MODELS["gpt"], TP, Contrastive(), trainer={"micro_batch_size": None})
        twin = cases.plain_twin(MODELS["gpt"], job)
        cases.train_to(job, 2)
        return job.state_dict(), twin.state_dict()

    trained, start = on_ranks(4, run)[0]
    (twin := MODELS["gpt"]()).load_state_dict(start)
    cases.plain_steps(twin, 2, loss_of=lambda model, samples: Contrastive().loss(model, default_collate(samples)))
    assert_close(trained, twin.state_dict())


class MeanTeacher:
    def __init__(self):
        self.teacher = harness.EMATeacher()

    def loss(self, model, batch):
        logits = model(batch[0])
        return F.mse_loss(logits, self.teacher(batch[0])) + logits.logsumexp(-1).mean()


@pytest.mark.exhaustive
def test_a_mean_teacher_is_divided_like_the_model():
    def run(engine):
        job = cases.trainer(MODELS["gpt"], engine, MeanTeacher(), trainer={"ema_decay": 0.5})
        cases.train_to(job, 3)
        return job.state_dict()

    assert_close(on_ranks(4, run, TP | CP)[0], on_ranks(1, run, {"name": "ddp"})[0])


@pytest.mark.usually("tp-cp")
@pytest.mark.parametrize("mesh", ["tp", "tp-cp"])
def test_lora_and_generation_equal_those_of_one_rank(mesh):
    def run(engine):
        job = cases.trainer(MODELS["llama"], engine, lora={"rank": 2, "targets": "all-linear"})
        cases.train_to(job, 3)
        prompt = Texts().inputs[:2]
        return job.state_dict(), job.run(lambda model: model.generate(prompt, max_new_tokens=4, min_new_tokens=4))

    (state, text), (expected_state, expected_text) = on_ranks(4, run, MESHES[mesh])[0], on_ranks(1, run, {})[0]
    assert_close(state, expected_state)
    assert torch.equal(text, expected_text)


@pytest.mark.exhaustive
def test_a_resume_on_another_mesh_of_as_many_ranks_gives_peers_one_random_stream():
    def run(engine, step):
        job = cases.trainer(partial(UsersModel, 0.5), engine)
        job.load("run", missing_ok=True)
        cases.train_to(job, step)
        job.save("run")
        return torch.rand(()).item()

    assert len(set(on_ranks(2, run, {}, 1))) == 2
    assert len(set(on_ranks(2, run, TP | {"tp_plan": UsersModel.PLAN}, 2))) == 1
