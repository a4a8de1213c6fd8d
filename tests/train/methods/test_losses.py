"""Each method's loss and gradients, against lightly's or against the formula written out."""

import pytest
import torch
import torch.nn.functional as F

from hpc.settings import recipe
from train import methods
from train.encoders.dropout import Dice
from train.methods import Batch, Step

pytestmark = pytest.mark.usefixtures("alone", "lightly", "_in_fp64")
IMAGES = 7


@pytest.fixture
def _in_fp64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def step(number=0):
    return Step(number=number, total=4, epoch=0, lr=1, peak_lr=2, batch_size=IMAGES, seed=0)


def batch_for(method, epoch=0.0):
    random, dice = torch.Generator().manual_seed(1), Dice()
    dice.start(torch.arange(IMAGES))
    groups = {
        name: torch.randn(IMAGES, each.per_image, 3, each.size, each.size, generator=random)
        for name, each in method.recipe.views.by_group().items()
    }
    return Batch(groups, dice.uniforms, torch.tensor(epoch))


def made(name, *overrides):
    """Every weight and centre is moved, so that a teacher differs from its student."""
    torch.manual_seed(0)
    method = methods.build(recipe.load(name, [f"train.batch_size={IMAGES}", *overrides]))
    for key, tensor in method.state_dict().items():
        if tensor.is_floating_point() and "running" not in key:
            tensor += 0.02 * torch.randn_like(tensor)
    return method, batch_for(method)


def check(method, batch, theirs):
    ours = method.loss(method(batch), torch.zeros(IMAGES), step())["loss"]
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]
    found = [(x, torch.autograd.grad(x, trained, materialize_grads=True)) for x in (ours, theirs)]
    assert any(gradient.any() for gradient in found[0][1])
    torch.testing.assert_close(*found, rtol=0, atol=1e-8)


def projected(network, batch):
    return [network.head(network.encoder(view)) for view in batch.views.unbind(1)]


def joined(network, groups):
    """Return the head's output for each view. Views of one size pass the encoder together."""
    rows = [network.encoder(group.transpose(0, 1).flatten(0, 1)) for group in groups]
    return network.head(torch.cat(rows)).split(IMAGES)


def test_byol():
    from lightly.loss import NegativeCosineSimilarity

    method, batch = made("byol")
    (p, q), (y, z) = (
        map(method.predictor, projected(method, batch)),
        projected(method.teacher, batch),
    )
    check(
        method, batch, 4 + 2 * (NegativeCosineSimilarity()(p, z) + NegativeCosineSimilarity()(q, y))
    )


def test_mocov3():
    def contrast(queries, keys):
        terms = torch.stack([F.cosine_similarity(query[None], keys) for query in queries]) / 0.2
        return 2 * 0.2 * -(terms.diag().exp() / terms.exp().sum(1)).log().mean()

    method, batch = made("mocov3")
    (p, q), (y, z) = (
        map(method.predictor, projected(method, batch)),
        projected(method.teacher, batch),
    )
    check(method, batch, contrast(p, z) + contrast(q, y))


def test_simsiam():
    from lightly.loss import NegativeCosineSimilarity

    method, batch = made("simsiam")
    (y, z), loss = projected(method, batch), NegativeCosineSimilarity()
    both = loss(method.predictor(y), z.detach()) + loss(method.predictor(z), y.detach())
    check(method, batch, both / 2)


def test_vicreg():
    from lightly.loss import VICRegLoss

    method, batch = made("vicreg")
    check(method, batch, VICRegLoss()(*projected(method, batch)))


def test_barlow():
    from lightly.loss import BarlowTwinsLoss

    method, batch = made("barlow", "method.redundancy_weight=0.0051")
    check(method, batch, BarlowTwinsLoss(0.0051)(*projected(method, batch)))


def test_swav():
    from lightly.loss import SwaVLoss

    method, batch = made("swav")
    scores = [F.normalize(z) @ method.prototypes.T for z in joined(method, batch.groups.values())]
    check(method, batch, SwaVLoss()(scores[:2], scores[2:])[0])


def lightlys_dino(method, students, teachers, temperature):
    from lightly.loss import DINOLoss

    loss = DINOLoss(method.config.prototypes, student_temp=0.1)
    loss.center = method.centre.view(1, 1, -1).clone()
    return loss(teachers, students, teacher_temp=temperature), loss.center.flatten()


def test_dino_and_its_centre_half_way_through_the_warm_up():
    method, _ = made("dino", "method.teacher_temperature=0.08")
    batch = batch_for(method, epoch=15.0)
    outputs = joined(method, batch.groups.values()), joined(method.teacher, [batch.views])
    theirs, centre = lightlys_dino(method, *outputs, temperature=0.06)
    check(method, batch, theirs)
    with torch.no_grad():
        method.after_step(method(batch), step())
    torch.testing.assert_close(method.centre, centre, rtol=0, atol=1e-12)


def test_dinov2_and_its_centres():
    from lightly.loss import IBOTPatchLoss, KoLeoLoss

    words = "views.groups.local.size=28", "views.size=28", "method.koleo_images=4"
    method, batch = made("dinov2", *words)
    side = 28 // method.recipe.model.patch_size
    slots, used, _ = method.choose_masks(batch_for(method), side**2)
    mask = torch.zeros(IMAGES, 2 * side**2, dtype=torch.bool)
    for image in range(IMAGES):
        mask[image, slots[image][used[image]]] = True
    mask = mask.view(2 * IMAGES, side, side)

    def tokens(vit, token=None):
        """The ViT runs as it always does, and hooks mask its patches and catch its tokens."""
        caught = []
        with (
            vit.patch_embed["proj"].register_forward_hook(
                lambda _, __, x: (
                    x if token is None else x.where(~mask[:, None], token[:, None, None])
                )
            ),
            vit.norm.register_forward_hook(lambda _, __, x: caught.append(x)),
        ):
            pooled = vit(batch.views.flatten(0, 1))
        return pooled.unflatten(0, (-1, 2)).unbind(1), caught[0][:, 1:][mask.flatten(1)]

    large, patches = tokens(method.encoder, method.mask_token[0, 0])
    teachers, teachers_patches = tokens(method.teacher.encoder)
    students = [*map(method.head, large), *joined(method, [batch.groups["local"]])]
    dino, centre = lightlys_dino(method, students, [*map(method.teacher.head, teachers)], 0.04)
    ibot = IBOTPatchLoss(method.config.prototypes)
    ibot.center.center = method.patch_centre[None].clone()
    patch_loss = ibot(method.teacher.head(teachers_patches), method.head(patches), mask)
    on_two_gpus = [part for view in large for part in view.split([4, 3])]
    koleo = sum(KoLeoLoss()(part) * len(part) / IMAGES for part in on_two_gpus)
    check(method, batch, dino + patch_loss + 0.1 * koleo)
    with torch.no_grad():
        method.after_step(method(batch_for(method)), step())
    expected = (centre, ibot.center.value[0])
    torch.testing.assert_close((method.centre, method.patch_centre), expected, rtol=0, atol=1e-12)


def test_dinov2_masks_blocks_of_either_view_within_the_ratios():
    method, _ = made("dinov2")
    (dice := Dice()).start(torch.arange(500))
    slots, used, computed = method.choose_masks(Batch({}, dice.uniforms, torch.tensor(0)), 196)
    assert computed.tolist() == used.flatten().nonzero()[:, 0].tolist()
    masks = torch.zeros(500, 392).scatter(1, slots, used.double()).view(500, 2, 14, 14)
    shares = masks.mean((2, 3))
    assert not shares.amin(1).any()
    assert (shares[:, 0] > 0).double().mean() == pytest.approx(0.5, abs=0.07)
    assert shares.amax(1).quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx(
        [0.1, 0.3, 0.5], abs=0.03
    )
    # In scattered masks, a masked patch's neighbour would be masked a third of the time.
    assert (masks[..., 1:] * masks[..., :-1]).sum() / masks[..., 1:].sum() > 0.7


def test_mae():
    from lightly.models.utils import normalize_mean_var, patchify

    method, batch = made("mae", "method.normalize_patches=true")
    vit, views, losses = method.encoder, batch.views[:, 0], []
    size = method.recipe.model.patch_size
    targets = normalize_mean_var(patchify(views, size))
    noise = batch_for(method).uniforms(targets.shape[1])
    for view, target, order in zip(views, targets, noise.argsort(1), strict=True):
        seen, hidden = order[: len(order) // 4], order[len(order) // 4 :]
        patches = vit.patch_embed["proj"](view).flatten(1).T
        tokens = torch.cat([vit.cls_token[0], patches]) + vit.pos_embed[0]
        known = method.to_decoder(vit.norm(vit.blocks(tokens[None, [0, *(seen + 1).tolist()]])))[0]
        grid = method.mask_token[0].repeat(len(order), 1).index_copy(0, seen, known[1:])
        rebuilt = method.decoder(torch.cat([known[:1], grid + method.positions[0]])[None])[0, 1:]
        channels_last = rebuilt.view(-1, 3, size**2).mT.flatten(1)
        losses.append(F.mse_loss(channels_last[hidden], target[hidden]))
    check(method, batch, torch.stack(losses).mean())


def test_lejepa():
    from lightly.loss import LeJEPALoss

    method, batch = made("lejepa")
    loss, z = LeJEPALoss(0.05), torch.stack(joined(method, batch.groups.values()))
    shape = (z.shape[2], method.config.directions)
    directions = F.normalize(torch.randn(shape, generator=step().generator), dim=0)
    loss.sigreg._generate_unit_vectors = lambda *_: directions
    # lightly keeps these three in fp32.
    loss.sigreg.t = t = torch.linspace(0, 3, 17)
    loss.sigreg.phi = (-(t**2) / 2).exp()
    loss.sigreg.weights = torch.tensor([1, *[2] * 15, 1]) * 3 / 16 * loss.sigreg.phi
    check(method, batch, loss(global_proj=z[:2], local_proj=z[2:]))


@pytest.mark.parametrize("name", ["byol", "mocov3", "dino", "dinov2"])
def test_a_teacher_moves_as_lightlys_does(name):
    from lightly.models.utils import update_momentum
    from lightly.utils.scheduler import cosine_schedule

    (method, batch), (twin, _) = (made(name, "method.momentum=0.6") for _ in range(2))
    with torch.no_grad():
        method.after_step(method(batch), step(1))
    momentum = cosine_schedule(1, 4 + 1, 0.6, 1)  # It reaches its end one step sooner.
    update_momentum(twin.encoder, twin.teacher.encoder, momentum)
    update_momentum(twin.head, twin.teacher.head, momentum)
    found = [list(each.teacher.parameters()) for each in (method, twin)]
    torch.testing.assert_close(*found, rtol=0, atol=1e-12)
