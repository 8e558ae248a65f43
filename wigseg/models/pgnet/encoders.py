"""PGNet's two encoders: Swin-B on a small copy of the image, and ResNet-18 on the image itself."""

import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from wigseg.models.backbones.encoders import TimmEncoder
from wigseg.models.branch import Normalize

TRANSFORMER_NAME, CNN_NAME = "swin_base_patch4_window7_224.ms_in22k", "resnet18.tv_in1k"
TRANSFORMER_SIZE = 224
# The last block's stochastic depth in the full Swin-B, which has 24. PGNet drops its last stage.
DROP_PATH_RATE, FULL_DEPTH = 0.5, 24
MEAN, STD = (124.55, 118.90, 102.94), (56.77, 55.97, 57.50)  # Of RGB from 0 to 255.


class PGNetEncoders(nn.Module):
    """RGB (B, 3, H, W) from 0 to 255 -> four feature maps of the transformer, then four of the CNN."""

    channels = (128, 256, 512, 512, 64, 128, 256, 512)
    strides = (4, 8, 16, 16, 4, 8, 16, 32)

    def __init__(self, view_size: int, pretrained: bool = False, folder: str | None = None) -> None:
        super().__init__()
        self.normalize = Normalize([value / 255 for value in MEAN], [value / 255 for value in STD])
        self.transformer = TimmEncoder(TRANSFORMER_NAME, (0, 1, 2), TRANSFORMER_SIZE, pretrained, folder)
        self.cnn = TimmEncoder(CNN_NAME, (1, 2, 3, 4), None, pretrained, folder)
        blocks = [module for module in self.transformer.modules() if hasattr(module, "drop_path1")]
        for index, block in enumerate(blocks):
            block.drop_path1 = block.drop_path2 = DropPath(DROP_PATH_RATE * index / (FULL_DEPTH - 1))

    def init_weights(self) -> None:
        self.transformer.init_weights()
        self.cnn.init_weights()

    def forward(self, images: Tensor) -> list[Tensor]:
        x, swin = self.normalize(images), self.transformer.network
        small = F.interpolate(x, TRANSFORMER_SIZE, mode="bilinear", align_corners=True)
        # PGNet reads the input of each stage's blocks, and the output of the last stage.
        tokens, token_maps = swin.patch_embed(small), []  # (B, h, w, C)
        for stage in (swin.layers_0, swin.layers_1, swin.layers_2):
            token_maps.append(stage.downsample(tokens))
            tokens = stage.blocks(token_maps[-1])
        return [*(tokens.permute(0, 3, 1, 2) for tokens in (*token_maps, tokens)), *self.cnn(x)]
