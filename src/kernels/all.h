/* The source of every kernel. */
#ifndef TUTTI_KERNELS_ALL_H
#define TUTTI_KERNELS_ALL_H

#include "kernels/mesh/packets.h"
#include "kernels/mesh/staged.h"
#include "kernels/norm/norm.h"
#include "kernels/p2p/messages.h"
#include "kernels/p2p/small.h"
#include "kernels/plan/executor.h"

#endif
