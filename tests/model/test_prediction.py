"""The multi-token prediction layer."""

import pytest
import torch
from torch.nn.functional import cross_entropy, rms_norm

from k3train.errors import UserError
from k3train.model.attnres import Residuals
from k3train.model.packing import Packing
from tests.support import assert_close, copies, draw_documents, packed, tiny, tiny_trainer

SMALL = "model.layers=3", "model.mtp=true"
DOCUMENTS = draw_documents(7, 1, 2, 9)


def losses(model, document):
    """The summed losses on the next token and on the one after it, as DeepSeek-V3 writes them."""
    tokens, mtp = torch.from_numpy(document), model.prediction
    packing = Packing.of_rows(1, len(tokens) - 1, tokens.device)
    features = model.before_head(model.residuals(tokens[:-1], packing))[0]
    following = rms_norm(model.embedding[tokens[:-1]], [32], mtp.embedding_gain, mtp.eps)
    before = torch.cat([torch.zeros(1, 32), rms_norm(features[:-1], [32], mtp.features_gain, mtp.eps)])
    (x,) = mtp.layer(Residuals((torch.cat([following, before], 1) @ mtp.merge.T,)), packing).settled()
    logits = rms_norm(x[1:], [32], mtp.before_head.gain, mtp.eps) @ model.head.T
    return torch.stack(
        [
            cross_entropy(features @ model.head.T, tokens[1:], reduction="sum"),
            cross_entropy(logits, tokens[2:], reduction="sum"),
        ]
    )


def test_packed_documents_give_the_loss_and_gradient_of_separate_ones():
    trainer = tiny_trainer(*SMALL, "optim.mtp_weight=0.4")
    outcome = trainer.gradients(packed([DOCUMENTS[:3], DOCUMENTS[3:], []], 12, most_rows=1))
    found = copies(trainer.engine.grads)
    trainer.engine.zero_grads()
    following, later = sum(losses(trainer.parts[0], document) for document in DOCUMENTS)
    (following + 0.4 * later).backward()
    assert (outcome.loss, outcome.apart["mtp_loss"]) == pytest.approx((following.item() / 19, later.item() / 15), 1e-12)
    assert_close(found, trainer.engine.grads, 1e-10)


def test_the_rest_of_the_model_and_its_scores_are_as_without_it():
    plain, predicting = tiny_trainer(SMALL[0]), tiny_trainer(*SMALL, "optim.mtp_weight=0")
    micros = packed([DOCUMENTS], 20)
    assert predicting.score(micros) == plain.score(micros)
    assert predicting.gradients(micros).loss == plain.gradients(micros).loss
    assert_close({name: predicting.engine.grads[name] for name in plain.engine.grads}, plain.engine.grads, 1e-12)


def test_it_needs_attnres():
    with pytest.raises(UserError, match=r"model\.attnres=true"):
        tiny(*SMALL, "model.attnres=false")
