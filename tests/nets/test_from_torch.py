"""Training a PyTorch module, against PyTorch's own training and against one process."""

import copy
import pickle

import numpy as np
import pytest

import stampflow as sf
from simulation import lose_a_worker
from support import fit, run_python
from torch_models import F, Lambda, Tagger, nn, torch

pytestmark = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers([1, 0, 0, 0, 0, 0], 12, (32, 6))
TABLE = {"tokens": TOKENS, "tags": (TOKENS * 5) % 12, "y": TOKENS[:, 0] % 3}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_twenty_steps_follow_pytorch_and_the_weights_come_back(tmp_path):
    module = Tagger()
    module.layer.linear1.bias.requires_grad = False
    twin, tokens, tags = (
        copy.deepcopy(module),
        *(torch.tensor(TABLE[n]) for n in ("tokens", "tags")),
    )
    # The norm cancels the last bias, whose gradient is then noise for Adam to magnify.
    twin.layer.norm2.requires_grad_(False)
    own = list(twin.layer.linear2.parameters())
    rest = [p for p in twin.parameters() if all(p is not other for other in own)]
    groups = [{"params": rest}, {"params": own, "lr": 0.02, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=0.3, eps=1e-4)
    net = sf.Network.from_torch(
        module,
        ["tokens"],
        optimizer=sf.nets.AdamW(0.01, weight_decay=0.3, epsilon=1e-4),
        frozen="layer.norm2",
        groups=[sf.nets.ParameterGroup("layer.linear2", 0.02, 0.0)],
    )
    with sf.Trainer(net, "tags", quiet=True) as trainer:
        for _ in range(20):
            optimizer.zero_grad()
            loss = F.cross_entropy(twin(tokens).transpose(1, 2), tags)
            loss.backward()
            optimizer.step()
            assert trainer.step(TABLE) == pytest.approx(loss.item(), abs=1e-4)
        trainer.model().save(tmp_path / "model")
    model = sf.load(tmp_path / "model")
    assert model.to_torch(module) is module
    for name, expected in twin.state_dict().items():
        np.testing.assert_allclose(module.state_dict()[name], expected, atol=2e-4, err_msg=name)
    logits = twin.eval()(tokens).detach()
    np.testing.assert_allclose(model.predict_raw({"tokens": tokens}), logits, atol=1e-3)
    assert model.predict({"tokens": TOKENS}).tolist() == logits.argmax(2).tolist()
    vectors = model.predict({"tokens": TOKENS}, output="embed")
    np.testing.assert_array_equal(vectors, module.embed(tokens).detach())
    expected = F.cross_entropy(logits.transpose(1, 2), tags).item()
    assert model.evaluate(TABLE) == {"loss": pytest.approx(expected, abs=1e-4)}
    program = "import sys, numpy, stampflow as sf; ids = numpy.ones((1, 6))"
    program += "; sf.load('model').predict({'tokens': ids})"
    run_python("-c", f"{program}; assert 'torch' not in sys.modules", cwd=tmp_path)
    with pytest.raises(sf.SettingError, match="the module has no such thing"):
        model.to_torch(nn.Linear(2, 2))


def test_one_fingerprint_as_replicas_or_stages_and_with_a_worker_lost():
    def loss(logits, y):
        return F.cross_entropy(logits, y, reduction="none", label_smoothing=0.1)

    module = Lambda(lambda m, tokens: m.tagger(tokens)[:, 0], tagger=Tagger(dropout=0.2))
    keywords = {"epochs": 3, "batch_size": 32, "micro_batches": 4, "clip_norm": 1.0}
    replicas, stages = (
        sf.Network.from_torch(module, ["tokens"], loss, stages=n, **keywords) for n in (1, 3)
    )
    alone = fit(TABLE, "y", replicas, valid=TABLE)
    assert alone.classes == list(range(12))
    assert set(alone.metrics) >= {"accuracy", "log_loss"}
    lost = lose_a_worker(TABLE, "y", 1, settings=replicas)
    assert lost.recoveries == 1
    others = lost, fit(TABLE, "y", replicas, workers=3), fit(TABLE, "y", stages, workers=3)
    assert {model.fingerprint for model in others} == {alone.fingerprint}
    assert (
        pickle.loads(pickle.dumps(alone, 4)).predict(TABLE).tolist()
        == alone.predict(TABLE).tolist()
    )


def test_lists_columns_side_by_side_and_classes_that_are_words():
    def run(m, ids, mask, numbers):
        return m.head((m.embed(ids) * mask[..., None]).sum(1)) + numbers

    module = Lambda(run, embed=nn.Embedding(9, 4), head=nn.Linear(4, 2))
    table = {"ids": [[1, 2, 3], [4], [], [8, 8]], "a": [1, 2, 3, 4], "b": [0.5, 0, 0, 1]}
    inputs = ["ids", "ids:mask", ["a", "b"]]
    net = sf.Network.from_torch(module, inputs, epochs=0)
    model = fit(table | {"y": list("xyyx")}, "y", net)
    expected = module.head(module.embed(torch.tensor([4])).sum(0)).detach() + torch.tensor([2, 0])
    np.testing.assert_allclose(model.predict_raw({"ids": [[4]], "a": 2, "b": 0})[0], expected, 1e-5)
    assert model.classes == ["x", "y"]
    with pytest.raises(sf.DataError, match="gives 2 value.* has 3 classes"):
        fit(table | {"y": list("xyzx")}, "y", net)
    with pytest.raises(sf.graph.GraphError, match="reduction='none'"):
        fit(
            table | {"y": [0, 1, 1, 0]}, "y", sf.Network.from_torch(module, inputs, F.cross_entropy)
        )


def test_losses_of_the_input_itself_of_several_labels_and_of_none(tmp_path):
    def shift(logits, tokens):
        return F.cross_entropy(
            logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )

    def both(logits, tags, y):
        return logits.gather(2, tags[..., None]).sum((1, 2)) * y

    module, tensors = nn.Embedding(12, 12), {name: torch.tensor(x) for name, x in TABLE.items()}
    logits, keywords = module(tensors["tokens"]).detach(), {"epochs": 1, "micro_batches": 1}
    for label, loss, expected in [
        ("tokens", shift, shift(logits, tensors["tokens"])),
        (["tags", "y"], both, both(logits, tensors["tags"], tensors["y"])),
        (None, lambda logits: logits * logits, logits * logits),
    ]:
        net, seen = sf.Network.from_torch(module, "tokens", loss, **keywords), []
        table = {"tokens": TOKENS} if label == "tokens" else TABLE
        record = {"callbacks": lambda _, losses, seen=seen: seen.append(losses["batch_loss"])}
        fit(table, label, net, checkpoint_dir=tmp_path / str(label), **record)
        assert seen == [pytest.approx(expected.mean().item(), abs=1e-5)]


def test_a_pretrained_body_of_16_bits_trains_with_its_dropout_and_a_frozen_norm_stays():
    class Body(nn.Sequential):
        from_pretrained = None

    body = Body(nn.Embedding(12, 4), nn.Dropout(0.25), nn.Flatten(), nn.BatchNorm1d(24))
    module = nn.Sequential(body.bfloat16().eval(), nn.Dropout(0.5).eval(), nn.Linear(24, 3))
    model = fit(TABLE, "y", sf.Network.from_torch(module, "tokens", epochs=1, frozen="0.3"))
    ops = [node.operation.op for node in model._learned.symbol.get_internals()]
    assert [op.rate for op in ops if op.name == "dropout" and op.training is None] == [0.25]
    before = copy.deepcopy(module.state_dict())
    for name, tensor in model.to_torch(module).state_dict().items():
        assert tensor.dtype == before[name].dtype
        assert torch.equal(tensor, before[name]) == name.startswith("0.3"), name
    assert not body.training


def test_a_bag_takes_lists_end_to_end_with_their_offsets():
    table = {"ids": [[0, 2, 3], [4], [], [8, 0]], "y": [0, 1, 1, 0]}
    bag, inputs = nn.EmbeddingBag(9, 2), ["ids:flat", "ids:offsets"]
    model = fit(table, "y", sf.Network.from_torch(bag, inputs, optimizer=sf.nets.SGD(1), epochs=1))
    flat, offsets = torch.tensor([0, 2, 3, 4, 8, 0]), torch.tensor([0, 3, 4, 4])
    F.cross_entropy(bag(flat, offsets), torch.tensor(table["y"])).backward()
    expected = (bag.weight - bag.weight.grad).detach()
    np.testing.assert_allclose(model.weights["weight"], expected, atol=1e-6)
    odd = Lambda(lambda m, ids, offsets: m.bag(ids, offsets + 0), bag=bag)
    with pytest.raises(sf.graph.GraphError, match="only an EmbeddingBag can read offsets"):
        fit(table, "y", sf.Network.from_torch(odd, inputs))
