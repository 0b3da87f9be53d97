"""The input and output conventions of the `parallax` model, shared by training and the runtime.

The inputs are downscaled images, rotated so that near objects are displaced to the right in the
thermal image. For each cell of the visible image, the model outputs the disparity: the rightward
offset of the same content in the thermal image.
"""

DISPARITY_CELL_SIZE_PX = 4
# Images whose width and height are multiples of this stride need no padding.
DISPARITY_STRIDE_PX = 32
# The images are scaled so that no disparity exceeds this value.
MAX_MODEL_DISPARITY_PX = 12
# The disparities that the model compares. Objects beyond the alignment distance are negative.
DISPARITY_CANDIDATES_PX = tuple(range(-4, 16, 2))
# Quantization parameters of the uint8 output.
DISPARITY_STEPS_PER_PX = 14
DISPARITY_ZERO_POINT = 56
