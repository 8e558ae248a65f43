"""The networks. Importing this package registers them with mmseg."""

from wigseg import compat
from wigseg.models.backbones.adapted_encoder import AdaptedEncoder
from wigseg.models.backbones.encoders import FrozenEncoder, TimmEncoder
from wigseg.models.backbones.resnet_front import ResNetFront
from wigseg.models.backbones.wignet import WiGNet
from wigseg.models.heads.context_head import Context, ContextHead
from wigseg.models.heads.decoder import Decoded, Decoder, Grafted
from wigseg.models.heads.grafting import Grafting
from wigseg.models.heads.multi_mask_head import MultiMaskHead
from wigseg.models.heads.wide_grafting import WideGrafting
from wigseg.models.matting_network import MattingNetwork
from wigseg.models.pgnet.segmentor import PGNet
from wigseg.models.refinement.refiner import Refiner
from wigseg.models.segmentor import GraftingSegmentor

__all__ = [
    "AdaptedEncoder",
    "Context",
    "ContextHead",
    "Decoded",
    "Decoder",
    "FrozenEncoder",
    "Grafted",
    "Grafting",
    "GraftingSegmentor",
    "MattingNetwork",
    "MultiMaskHead",
    "PGNet",
    "Refiner",
    "ResNetFront",
    "TimmEncoder",
    "WiGNet",
    "WideGrafting",
]

compat.allow_mmengine_checkpoints()
