# The lite model as its weights file describes it: ConvNeXt-Pico is its context branch.
_base_ = "slim_detail.py"

model = dict(
    view_size=288,
    context=dict(
        backbone=dict(
            type="TimmEncoder",
            name="convnext_pico.d1_in1k",
            out_indices=(0, 1, 2, 3),
            # The gradients of these would be half of a step's time on a CPU.
            frozen=("stem", "stages_0", "conv_dw"),
        )
    ),
    context_head=dict(channels=(128, 64, 64, 32), attention_layers=2, dropout=0.05),
    test_cfg=dict(passes=(768,), sure=4),
)
