"""What a task of your own is made from. Provisional: it may change between releases."""

from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing
from foveal.data.loading.dataset import BatchDataset
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match, Reader
from foveal.data.samples import Samples
from foveal.data.stores.files import ImageFiles
from foveal.data.tables.catalog import find_tables
from foveal.data.tables.columns import Columns
from foveal.data.tables.entries import read_entries
from foveal.data.transforms.normalize import Normalizer
from foveal.data.transforms.paired import View, draw_view
from foveal.engine.loop import TrainJob
from foveal.inference.inputs import PredictInputs
from foveal.inference.pooled import PooledPredictor
from foveal.inference.predictor import Evaluation, ExportSpec, LoadedModel, Prediction, Predictor
from foveal.inference.responses import Response
from foveal.models.backbone import Backbone, create_backbone
from foveal.models.config import ModelConfig
from foveal.models.ref import ModelRef
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import Figure, Gallery, ReportData
from foveal.settings import Settings
from foveal.spec import Metric, TaskSpec
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder
from foveal.training.pooled import PooledBuilder

__all__ = [
    "Backbone",
    "BatchDataset",
    "Builder",
    "Columns",
    "Evaluation",
    "Evidence",
    "ExportSpec",
    "Figure",
    "Gallery",
    "ImageDataset",
    "ImageFiles",
    "LoadedModel",
    "Match",
    "Metric",
    "ModelConfig",
    "ModelOptions",
    "ModelRef",
    "Normalizer",
    "PooledBuilder",
    "PooledPredictor",
    "PredictInputs",
    "Prediction",
    "Predictor",
    "Preprocessing",
    "Problems",
    "Reader",
    "ReportData",
    "Response",
    "Samples",
    "Settings",
    "TaskDefaults",
    "TaskSpec",
    "TrainJob",
    "View",
    "as_data_uri",
    "create_backbone",
    "draw_view",
    "find_tables",
    "read_entries",
]
