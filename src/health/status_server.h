/* Answers `tutti status` (health/status_format.h). While a process has communicators, one thread does that for them
 * all. No call waits for it, and a communicator for which it cannot be started works all the same. */
#ifndef TUTTI_HEALTH_STATUS_SERVER_H
#define TUTTI_HEALTH_STATUS_SERVER_H

#include "init/comm.h"

/* Once it has its rank. */
void inquiry_add(tutti_comm *comm, const tutti_id *id);

/* Before any part of it is freed, whether or not it was added. */
void inquiry_remove(tutti_comm *comm);

/* From the control's event, for each MAIL_INQUIRY. */
void inquiry_note_mail(tutti_comm *comm);

/* Logs the rank's record, unless that takes more than a moment. */
void inquiry_log(tutti_comm *comm);

#endif
