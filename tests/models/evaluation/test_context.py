"""The choice of scoring and calibration data."""

from tests.models.tiny_models import IMAGES, build_resnet
from workbench.models.evaluation.context import EvaluationContext, load_evaluation_data
from workbench.models.loading.reference_model import ReferenceModel


def test_scoring_batch_is_fixed_before_calibration_batch_is_read():
    reference_model, options = ReferenceModel(build_resnet()), {"seed": 0, "progress": False}
    splits = load_evaluation_data(reference_model, None, IMAGES, None, tokens=None, window=None, **options)
    with EvaluationContext(reference_model, splits, needs_calibration=False, **options) as context:
        assert context.scoring_batch.main_input.equal(IMAGES)
    with EvaluationContext(reference_model, splits, needs_calibration=True, **options) as context:
        assert context.scoring_batch.main_input.equal(IMAGES[12:])
        assert context.calibration_batch.main_input.equal(IMAGES[:12])
        assert context.scoring_batch.main_input.equal(IMAGES[12:])
