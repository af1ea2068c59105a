import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purestep import fold_in, seeded
from purestep.testing import assert_trees_equal
from tests import shrunken
from tests.commands import bind
from tests.support import cli, first_job, refused, sharded_batch, with_weights


@pytest.mark.parametrize("penalty", [0.0, 10.0])
def test_the_step_is_the_ordinary_loop(penalty, tmp_path):
    settings = bind("SHARDS=1", f"Wgan.penalty={penalty}", "rmsprop.eps=0.001")
    job, state = first_job([*shrunken.arguments("wgan", tmp_path), *settings], tmp_path / "run")
    model, batch = with_weights(job, state).train(), sharded_batch(job, 0)
    optimizers = {name: torch.optim.RMSprop(net.parameters(), 1e-3, eps=1e-3) for name, net in model.items()}
    for name, turn in (("critic", 0), ("critic", 1), ("generator", 0)):
        real = batch.shards[0]["pixels"][:, turn].permute(0, 3, 1, 2) / 127.5 - 1
        with seeded(fold_in(fold_in(state.rng, name, turn), 0, 0)):
            fake, share = model.generator(torch.randn(4, 32)), torch.rand(4, 1, 1, 1)
        loss = (
            model.critic(fake).mean() - model.critic(real).mean()
            if name == "critic"
            else -model.critic(fake).mean()
        )
        if name == "critic" and penalty:
            between = (real + share * (fake - real)).detach().requires_grad_()
            (slopes,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
            loss = loss + penalty * (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        model.zero_grad()
        loss.backward()
        optimizers[name].step()
        if not penalty:
            for param in model.critic.parameters():
                param.data.clamp_(-0.01, 0.01)
    after, _ = job.training.train_step(state, batch)
    torch.testing.assert_close(after.params | after.buffers, dict(model.state_dict()))
    assert after.step == 1


def test_a_bad_update_undoes_the_whole_step(tmp_path):
    job, state = first_job(shrunken.arguments("wgan", tmp_path), tmp_path / "run")
    batch = sharded_batch(job, 0)
    batch.shards[0]["pixels"] = batch.shards[0]["pixels"].float().index_fill(1, torch.tensor([1]), torch.nan)
    after, _ = job.training.train_step(state, batch)
    assert_trees_equal(after, state.replace(step=torch.tensor(1), first_nonfinite=torch.tensor(1)))


def test_samples_go_to_png_and_tensorboard_and_predict_overwrites_none(tmp_path):
    judge = "Wgan.judge=@SmallCnn()", "SmallCnn.widths=(4, 4)", "Data.scenes=(10, 25, 0)"
    cli(*shrunken.arguments("wgan", tmp_path), *bind(*judge), f"--workdir={tmp_path / 'run'}")
    assert "figure" in EventAccumulator(str(tmp_path / "run/tensorboard/gan")).Reload().Tags()["images"]
    cli("predict", tmp_path / "run", tmp_path / "drawn", "--count=2", "--step=6")
    grid, second = (
        Image.open(tmp_path / "run/figures/gan_6.png"),
        Image.open(tmp_path / "drawn/sample_00001.png"),
    )
    assert grid.size == (90, 90)
    assert grid.crop((19, 1, 35, 17)).tobytes() == second.tobytes()
    assert "holds samples already" in refused("predict", tmp_path / "run", tmp_path / "drawn")
