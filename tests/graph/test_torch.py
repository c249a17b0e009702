"""Imported modules against PyTorch. Most run on NumPy's kernels, which need no compiling."""

import pytest

import stampflow.graph as sg
from torch_models import F, Lambda, Tagger, compare_with_torch, nn, torch, translate

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def tokens(high=12):
    ids = torch.randint(1, high, (5, 6))
    ids[0, 4:] = 0
    return ids


def flat(*parts):
    return torch.cat([part.reshape(part.shape[0], -1).float() for part in parts], 1)


def pointwise(m, x):
    x = m.linear(x)
    unary = "gelu silu mish elu selu hardswish hardsigmoid hardtanh relu6 leaky_relu softplus glu"
    methods = "abs neg exp expm1 sin cos erf tanh sigmoid square floor ceil round sign"
    positive = "log log1p log2 sqrt rsqrt reciprocal"
    return flat(
        *(getattr(F, name)(3 * x) for name in [*unary.split(), "logsigmoid", "normalize"]),
        *(getattr(x, name)() for name in methods.split()),
        *(getattr(x.abs() + 1, name)() for name in positive.split()),
        *(m.prelu(x), F.gelu(x, approximate="tanh"), x.clamp(-0.2, 0.3), x.clamp(min=0), 2 - x),
        *(
            x.sub(x.flip(1), alpha=2),
            2**x,
            x.detach() // 0.3,
            x % 0.3,
            x.lerp(x * x, 0.2),
            x.softmax(1),
        ),
        *(x.masked_fill((x > 0) & ~(x > 0.5) | (x < -1), 2), torch.where(x > 0, x, 0.0)),
        *(x.max(1)[0], x.min(2)[1], x.amax((1, 2)), x.argmax(-1), x.var(1), x.std(2, False)),
        *(x.logsumexp(1), x.cumsum(2), x.norm(1, 2), (x > 0).any(1), (x > -1).all(2), x.sum(-1)),
        *(F.cosine_similarity(x, x.exp(), -1), x.maximum(-x), (x / x.shape[0]) * x.shape[0]),
    )


def rearrange(m, x):
    x, rows = m.linear(x), torch.arange(x.shape[0])
    order = x.argmax(2, keepdim=True)
    return flat(
        *(x[:, 1], x[:, ::2, -3:], x.permute(0, 2, 1), x.repeat(1, 2, 3), x.roll((1, -2), (1, 2))),
        *(*x.chunk(3, 2), *x.split([1, 5], 1), *x.unbind(1), torch.stack([x, -x], 2), x.tril(-1)),
        *(F.pad(x, (1, -1, 0, 2), value=3.0), F.pad(x, (2, 1), "reflect"), x.unfold(1, 3, 2)),
        *(x.gather(2, order), x[rows, order[:, 0, 0] - 2], x[:, [0, 2], [1, 1]], x[:, [3, -1]]),
        *(
            x.repeat_interleave(2, 1),
            F.one_hot(order, 4),
            x.new_ones(x.shape[0], 2),
            x.narrow(1, 1, 2),
        ),
        *(
            torch.einsum("bij,bkj->bik", x, x),
            torch.einsum("...j,jk,b...->bk", torch.ones(6, 4), m.linear.weight, x[..., 0]),
        ),
        torch.baddbmm(x[:, :, :1], x, x.mT, beta=0.5, alpha=2.0),
    )


def mutate(m, x):
    y = m.linear(x)
    view, before = y[:, 1:3], y.clone()
    y[:, 2] = x[:, 0] * 3
    y[:, :, 1] += y[:, :, 0].clone()
    y.mT[:, 3].mul_(2)
    y[y > 1] = 1.0
    with torch.no_grad():
        held = m.linear(x).exp_()
        if m.training:
            m.level.mul_(0.5).add_(y.mean())
    out = torch.zeros(x.shape[0], 6)
    out[:, :4] = view[:, 1]
    mask, places = x[:, :, 0] > 0, torch.arange(12).view(2, 6)
    mask[:, 1] = True
    places[:, 1:] -= 1
    out = (out * mask)[:, places[0]]
    return flat(view, before, held * y.clone(), before.detach() * before, out, y.relu_() + m.level)


def lose(m, x):
    y, classes, weights = m.linear(x), x.argmax(2), torch.arange(1.0, 5.0)
    shares, each = x.softmax(2), {"reduction": "none"}
    classes = classes.masked_fill(x[..., 0] > 1, -100)
    return flat(
        F.cross_entropy(y.transpose(1, 2), classes, **each),
        F.cross_entropy(y.transpose(1, 2), classes, weights, label_smoothing=0.1, **each),
        F.cross_entropy(y[:, 0], shares[:, 0], label_smoothing=0.2, **each),
        F.nll_loss(y[:, 0].log_softmax(1), classes[:, 0], **each),
        F.binary_cross_entropy_with_logits(y, shares, pos_weight=weights, **each),
        F.binary_cross_entropy(y.sigmoid(), shares, **each),
        F.kl_div(y, shares, **each),
        *(loss(y, x, **each) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
    )


def less_common(m, x):
    y, at = m.linear(x), x.argmax(2, keepdim=True)
    image, gains = y.view(-1, 1, 6, 4), m.linear.bias[:, None]
    return flat(
        *(y.tan(), y.sinh(), y.cosh(), y.exp().log10(), y.isfinite(), F.celu(y, 0.5)),
        *(F.threshold(y, 0.1, 2), y.logaddexp(x[:, :1]), y.addcdiv(y, x.exp()), y.diff(2, 1)),
        *(*torch.var_mean(y, 1), F.pairwise_distance(y, x), y.tile(2), *y.tensor_split(4, 1)),
        *(y.scatter(2, at, 2.0), y.scatter_add(2, at, y[..., :1]), F.unfold(image, 3, 1, 1, 2)),
        *(y.index_add(1, torch.tensor([1, 1]), y[:, :2]), F.pixel_unshuffle(image, 2)),
        *(F.adaptive_max_pool1d(y, 2), F.adaptive_max_pool2d(image, (3, 1))),
        F.interpolate(y, 7, mode="linear"),
        F.interpolate(image, (4, 3), mode="bicubic", antialias=True),
        y @ torch._weight_norm(m.linear.weight, gains, 0),
    )


@pytest.mark.parametrize("function", [pointwise, rearrange, mutate, lose, less_common])
def test_families_of_ops(function):
    parts = {"linear": nn.Linear(4, 4), "prelu": nn.PReLU(6), "level": torch.ones(())}
    compare_with_torch(Lambda(function, **parts), torch.randn(5, 6, 4))


def test_layers_for_images_with_their_buffers():
    layers = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4, momentum=0.3), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 1, 1), nn.Conv2d(4, 4, 2, padding="same", groups=4), nn.GroupNorm(2, 4)),
        *(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.Upsample(scale_factor=1.5, mode="bilinear")),
        *(
            nn.AvgPool2d(2),
            nn.InstanceNorm2d(2),
            nn.AdaptiveAvgPool2d((4, 5)),
            nn.LayerNorm((4, 5)),
        ),
        *(nn.Flatten(2), nn.Conv1d(2, 3, 3, dilation=2), nn.MaxPool1d(2), nn.RMSNorm(8)),
    )
    compare_with_torch(layers, torch.randn(5, 3, 9, 11))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    def run(m, x):
        outputs, last = m.layer(x)
        return flat(
            outputs, *(state.transpose(0, 1) for state in (last if kind is nn.LSTM else [last]))
        )

    layer = kind(4, 3, 2, batch_first=True, bidirectional=True)
    compare_with_torch(Lambda(run, layer=layer), torch.randn(5, 3, 4))


def test_dropout_follows_the_mode_in_every_layer_that_has_it():
    def run(m, x):
        return flat(m.lstm(x)[0], F.scaled_dot_product_attention(x, x, x, None, 0.3 * m.training))

    x = torch.randn(5, 3, 4).numpy()
    symbol, _ = translate(Lambda(run, lstm=nn.LSTM(4, 3, 2, batch_first=True, dropout=0.4)), [x])
    ops = [node.operation.op for node in symbol.get_internals()]
    assert [op.rate for op in ops if getattr(op, "training", False) is None] == [0.4, 0.3]


def test_random_numbers_are_drawn_in_training_alone():
    def run(m, x):
        if not m.training:
            return x.repeat(1, 4)
        kept = (0.8 + torch.rand(x.shape[0], 1)).floor_()  # Stochastic depth, as ViTs write it.
        return flat(kept, torch.randn_like(x), x.clone().normal_(3, 2), x.bernoulli())

    x = torch.full((4000, 1), 0.25).numpy()
    executor = translate(Lambda(run), [x])[0].simple_bind(backend="numpy", x0=x)
    draws = executor.forward(True)[0].copy()
    assert draws.mean(0) == pytest.approx([0.8, 0, 3, 0.25], rel=0.04, abs=0.04)
    assert draws.std(0) == pytest.approx([0.4, 1, 2, 0.433], rel=0.05)
    assert abs(torch.tensor(draws).T.corrcoef().triu(1)).max() < 0.06
    assert (executor.forward(False)[0] == 0.25).all()


def test_bags_and_a_transformer_with_tied_weights_and_padding():
    bags = nn.ModuleList(
        nn.EmbeddingBag(12, 3, mode=m, padding_idx=0) for m in ("sum", "mean", "max")
    )
    module = Lambda(
        lambda m, ids: flat(*(bag(ids) for bag in m.bags), m.tagger(ids)),
        bags=bags,
        tagger=Tagger(),
    )
    compare_with_torch(module, tokens())


def test_a_causal_encoder_and_queries_that_see_nothing():
    def run(m, x):
        hidden = F.scaled_dot_product_attention(
            *[m.encoder(x, m.mask)[:, None]] * 3, x[:, None, :, :1] > 0
        )
        return flat(hidden)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    compare_with_torch(Lambda(run, encoder=encoder, mask=mask), torch.randn(5, 6, 4))


@pytest.mark.parametrize("reads_all", [False, True])
def test_only_the_position_that_is_read_is_computed(reads_all):
    def run(m, x):
        hidden = m.layer(x)
        return hidden[:, -2] + hidden.mean(1) if reads_all else hidden[:, -2]

    module = Lambda(run, layer=nn.TransformerEncoderLayer(4, 2, 9, 0.0, batch_first=True))
    compare_with_torch(module, x := torch.randn(5, 6, 4))
    shapes = [value.shape for value in translate(module, [x.numpy()])[0].get_internals()]
    assert ((None, 6, 9) in shapes) == reads_all


def test_a_module_that_branches_on_its_mode():
    module = Lambda(
        lambda m, x: m.linear(x).tanh() if m.training else m.linear(x) * 2, linear=nn.Linear(4, 2)
    )
    compare_with_torch(module, torch.randn(5, 4))


@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM", "GPT2LMHeadModel"])
def test_families_of_transformers(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    config = kind.config_class(
        vocab_size=12, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config.update({"intermediate_size": 16, "num_key_value_heads": 1, "initializer_range": 0.3})
    config.update({key: 0.0 for key, x in config.to_dict().items() if "drop" in key and x})
    ids = tokens()
    compare_with_torch(
        kind(config), ids, (ids > 0).long(), keywords=["input_ids", "attention_mask"]
    )


def test_minilm_as_it_is_published():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    load = pytest.importorskip("transformers").AutoModel.from_pretrained
    ids = tokens(30_000)
    compare_with_torch(load("sentence-transformers/all-MiniLM-L6-v2", **rates), ids, ids > 0)


def test_what_cannot_be_imported_is_listed_with_its_lines():
    class Odd(nn.Linear):
        def forward(self, x):
            x.lgamma()  # Nothing uses it.
            x = F.linear(x, self.weight).atan()
            return x.sort()[0]

    x, line = [torch.randn(5, 4).numpy()], Odd.forward.__code__.co_firstlineno
    listed = rf"atan.* .test_torch.py:{line + 2}.*\n.*sort.* .test_torch.py:{line + 3}"
    with pytest.raises(sg.GraphError, match=listed) as caught:
        translate(Odd(4, 4), x)
    assert "lgamma" not in str(caught.value)

    class Reverse(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x * 1), staticmethod(lambda ctx, g: -g)

    for function, problem in [
        (lambda m, x: Reverse.apply(m.linear(x)), "ReverseBackward is a gradient of the module's"),
        (lambda m, x: m.linear(x).softmax(0), "depends on the other rows"),
        (lambda m, x: m.linear(x) if x.sum() > 0 else x, "must not branch on a tensor's values"),
    ]:
        with pytest.raises(sg.GraphError, match=problem):
            translate(Lambda(function, linear=nn.Linear(4, 4)), x)
