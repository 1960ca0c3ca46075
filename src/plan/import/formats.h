/* The importers, one for each format that plan/read.h tells apart. Each adds to a plan that holds only its name, its
 * path and the defaults. Those of JSON leave their first fault in the document. */
#ifndef TUTTI_PLAN_IMPORT_FORMATS_H
#define TUTTI_PLAN_IMPORT_FORMATS_H

#include "plan/document.h"

tutti_status import_msccl(const char *xml, size_t bytes, struct plan *plan);
void import_mscclpp(struct document *document, struct plan *plan);
void import_native(struct document *document, struct plan *plan);

#endif
