/* NCCL's and RCCL's topology XML. */
#ifndef TUTTI_TOPO_XML_H
#define TUTTI_TOPO_XML_H

#include "topo/tree.h"
#include "tutti.h"

/* What NCCL writes as the target of a link to an NVSwitch that the host cannot see. */
#define UNSEEN_SWITCH "fffffff:ff:ff.0"

/* Adds a system to the tree for each host in the file. Values that we use are checked here, and trusted afterwards.
 * With `may_be_empty`, a file without elements adds no system, and one without CPUs an empty one. */
tutti_status xml_read(struct tree *tree, const char *path, bool may_be_empty);

tutti_status xml_write(const struct tree *tree, const char *path);

#endif
