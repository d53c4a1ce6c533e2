"""Which parameters go where, against timm's own grouping and lists written by hand."""

import pytest
import timm
import timm.optim
import torch
import torchvision
import transformers
from harness.models.gpt import GPT

from harness.config.param_groups import read_rules
from harness.config.schema import TrainerConfig
from harness.engines.layout import Layout
from harness.errors import Refusal
from harness.optim import kinds
from harness.optim.groups import Grouping
from harness.optim.muon import Muon
from tests import toys


def grouping(model, optimizer=torch.optim.AdamW, rules=(), **trainer):
    return Grouping(Layout(model, []), optimizer, read_rules(rules), TrainerConfig(**trainer), True)


def groups_by_name(*arguments, **settings):
    plans = grouping(*arguments, **settings).plans
    return {param.name: group for plan in plans for group in plan.groups for param in group.params}


def test_layer_decay_and_no_weight_decay_of_a_vit_are_timms():
    with torch.device("meta"):
        model = timm.create_model("vit_tiny_patch16_224", depth=3)
    names = {parameter: name for name, parameter in model.named_parameters()}
    actual = groups_by_name(model, layer_decay=0.5, use_no_weight_decay=True)
    for group in timm.optim.param_groups_layer_decay(model, 0.1, model.no_weight_decay(), layer_decay=0.5):
        for name in map(names.get, group["params"]):
            if name.startswith("norm."):  # timm counts it with the last block, and BEiT with the head
                continue
            assert (actual[name].scale, actual[name].settings.get("weight_decay", 0.1)) == (
                group["lr_scale"],
                group["weight_decay"],
            ), name


BERT = transformers.BertConfig(num_hidden_layers=2)
DEPTHS = [
    (torchvision.models.resnet18, "conv1 0, bn1 0, layer1.0 1, layer2.1 4, layer4.1 8, fc 9"),
    (torchvision.models.convnext_tiny, "features.0 0, features.1.0 1, features.2 4, features.7.2 18, classifier 19"),
    (lambda: timm.create_model("convnext_atto"), "stem 0, stages.0.blocks.1 2, stages.1.downsample 3, head 13"),
    (lambda: timm.create_model("swin_tiny_patch4_window7_224"), "patch_embed 0, layers.2.blocks.0 5, head 13"),
    (
        lambda: transformers.BertForSequenceClassification(BERT),
        "bert.embeddings 0, bert.encoder.layer.1 2, bert.pooler 3, classifier 3",
    ),
    (
        lambda: torch.nn.ModuleDict(
            {
                "embed": torch.nn.Embedding(5, 2),
                "blocks": torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(2, 1, 2) for _ in range(2)),
                "norm": torch.nn.LayerNorm(2),
                "unembed": torch.nn.Linear(2, 5),
            }
        ),
        "embed 0, blocks.1 2, norm 3, unembed 3",
    ),
    (toys.Cnn, "blocks.0 1, blocks.1 2, head 3"),
]


@pytest.mark.parametrize(("build", "expected"), DEPTHS)
def test_layers_are_counted_from_the_input_to_the_head(build, expected):
    with torch.device("meta"):
        groups = groups_by_name(build(), layer_decay=0.5)
    depths = {path: int(depth) for path, depth in map(str.split, expected.split(", "))}
    for path, depth in depths.items():
        scales = {group.scale for name, group in groups.items() if name.startswith(path + ".")}
        assert scales == {0.5 ** (max(depths.values()) - depth)}, path


@pytest.mark.parametrize(
    ("build", "for_adamw"),
    [
        (torchvision.models.resnet18, ["fc.weight"]),
        (toys.Lm, ["embed.weight"]),
        (
            lambda: timm.create_model("vit_tiny_patch16_224", depth=2),
            ["cls_token", "pos_embed", "patch_embed.proj.weight", "head.weight"],
        ),
        (
            lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2)),
            ["model.embed_tokens.weight", "lm_head.weight"],
        ),
        (lambda: GPT(11, 4, 2, 8, 2), ["tokens.weight", "positions.weight"]),
    ],
)
def test_muon_leaves_embeddings_heads_and_vectors_to_adamw(build, for_adamw):
    with torch.device("meta"):
        groups = groups_by_name(model := build(), Muon)
    vectors = [name for name, param in model.named_parameters() if param.dim() < 2]
    assert {name for name, group in groups.items() if not group.settings["use_muon"]} == {*for_adamw, *vectors}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"match": "haed"}, "param_groups.0.match has haed, which matches no parameter.*head"),
        ({"match": ["head", "blocks.7"]}, "blocks.7, which matches no parameter"),
        ({"lr": 0.1}, "does not name its parameters"),
        ({"match": "head", "lr": "fast"}, "param_groups.0.lr must be a number"),
        ({"match": "head", "lr_scale": -1}, "at least 0"),
        ({"match": "head", "optimizer": "sdg"}, "no such optimizer.*sgd"),
        ({"match": "*", "start_step": 5}, "no parameter trains at step 1"),
    ],
)
def test_a_bad_item_is_refused(rule, expected):
    with pytest.raises(Refusal, match=expected):
        grouping(toys.Cnn(), rules=[rule])


def test_an_item_that_an_earlier_one_hides_is_noted():
    notes = grouping(toys.Cnn(), rules=[{"match": "blocks"}, {"match": "blocks.1", "lr": 1}]).notes
    assert len(notes) == 1 and "param_groups.1 has no effect" in notes[0] and "the first match wins" in notes[0]


@pytest.mark.parametrize(
    ("package", "name"), [(package, name) for package, names in kinds._ELEMENTWISE.items() for name in names.split()]
)
def test_each_optimizer_that_is_listed_as_elementwise_gives_the_same_on_flat_pieces(package, name):
    kind = getattr({"torch": torch.optim, "timm": timm.optim}.get(package) or __import__(package), name)
    start, *gradients = torch.randn(9, 160, 130, generator=torch.Generator().manual_seed(0))

    def trained(cut):
        parameters = [piece.clone() for piece in cut(start)]
        optimizer = kind([{"params": parameters, "weight_decay": 0.1}], lr=0.01)
        assert kinds.kind_of(optimizer, optimizer.param_groups[0], "auto") is kinds.OptimizerKind.ELEMENTWISE
        getattr(optimizer, "train", int)()
        for gradient in gradients:
            for parameter, piece in zip(parameters, cut(gradient), strict=True):
                parameter.grad = piece.clone()
            optimizer.step()
        return torch.cat([piece.flatten() for piece in parameters])

    torch.testing.assert_close(
        trained(lambda tensor: tensor.flatten().split([1, 799, 20000])), trained(lambda tensor: [tensor])
    )
