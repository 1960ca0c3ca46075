/* The kernels of abi/kernels.h, in the order of enum kernel, as each back end loads them. */
#ifndef TUTTI_KERNELS_IMAGE_H
#define TUTTI_KERNELS_IMAGE_H

#include "device/device.h"

extern const struct image kernels_image;

#endif
