import pytest
import torch
import torch.nn.functional as F
from support.kernels import assert_same_function, on_every_device, random_tensors

from perf_recipes.runtime.backends.portable import cross_entropy as kernel


@on_every_device
@pytest.mark.parametrize("spread", [1, 30])
def test_matches_torch(like, spread, monkeypatch):
    monkeypatch.setattr(kernel, "_CPU_BLOCK", 200)  # several blocks, the last one short
    monkeypatch.setattr(kernel, "_GPU_BLOCK", 200)
    labels = torch.randint(50, (7, 3), generator=torch.Generator().manual_seed(0))
    assert_same_function(
        lambda logits: kernel.cross_entropy(logits * 1, labels.to(logits.device)),
        lambda logits: F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none"),
        [spread * random_tensors(like, (7, 3, 50))[0]],
    )


def test_the_logits_stay_readable_and_then_hold_their_gradient():
    logits = random_tensors({}, (6, 2, 50))[0].requires_grad_() * 1
    before = logits.detach().clone()
    loss = kernel.cross_entropy(logits, torch.zeros(6, 2, dtype=torch.long))
    assert torch.equal(logits, before)  # MTP counts its correct guesses afterwards
    (gradient,) = torch.autograd.grad(loss.sum(), logits)
    assert gradient.data_ptr() == logits.data_ptr()
