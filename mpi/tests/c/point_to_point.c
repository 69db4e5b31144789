/* Point-to-point behaviour that the standard fixes. Each rank sends to its right. */
#include "check.h"

enum { LARGE = 300000 };
static int out[LARGE], in[LARGE];
static MPI_Status status;

static void fill(int n) {
    for (int i = 0; i < n; i++) out[i] = rank + i, in[i] = -1;
}

static void arrived(int n, int tag) {
    EQUAL(status.MPI_SOURCE, left), EQUAL(status.MPI_TAG, tag);
    EQUAL(count_of(&status, MPI_INT), n), CHECK(!cancelled(&status));
    for (int i = 0; i < n; i++) EQUAL(in[i], left + i);
}

static void every_mode(void) {
    int (*blocking[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend,
                                                                              MPI_Rsend, MPI_Bsend};
    int (*started[])(const void *, MPI_Count, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Isend_c,     MPI_Issend_c,     MPI_Irsend_c,     MPI_Ibsend_c,
        MPI_Send_init_c, MPI_Ssend_init_c, MPI_Rsend_init_c, MPI_Bsend_init_c};
    static char room[sizeof out + MPI_BSEND_OVERHEAD];
    int lengths[] = {0, 1, 999, LARGE}, got;
    void *address;
    for (int l = 0; l < COUNT(lengths); l++)
        for (int mode = 0; mode < 12; mode++) {
            MPI_Request receive, send = MPI_REQUEST_NULL;
            int n = lengths[l];
            fill(n);
            MPI_Buffer_attach(room, sizeof room);
            MPI_Irecv(in, LARGE, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receive);
            MPI_Barrier(WORLD);
            if (mode < 4) blocking[mode](out, n, MPI_INT, right, mode, WORLD);
            else started[mode - 4](out, n, MPI_INT, right, mode, WORLD, &send);
            if (mode >= 8) MPI_Start(&send);
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            EQUAL(send != MPI_REQUEST_NULL, mode >= 8);
            if (mode >= 8) MPI_Request_free(&send);
            status.MPI_ERROR = 77;
            MPI_Wait(&receive, &status);
            arrived(n, mode), EQUAL(status.MPI_ERROR, 77);
            MPI_Buffer_detach(&address, &got);
            CHECK(address == room && got == sizeof room);
        }
}

static void a_synchronous_send_waits_for_its_receive(void) {
    MPI_Request send;
    int flag;
    MPI_Issend(out, 1, MPI_INT, right, 0, WORLD, &send);
    MPI_Probe(left, 0, WORLD, &status);
    MPI_Test(&send, &flag, &status), EQUAL(flag, 0);
    MPI_Barrier(WORLD);
    MPI_Recv(in, 1, MPI_INT, left, 0, WORLD, &status);
    MPI_Wait(&send, &status);
}

static void a_buffered_send_frees_its_buffer_at_once(void) {
    static char room[sizeof out + MPI_BSEND_OVERHEAD];
    MPI_Request flush;
    MPI_Count got;
    void *address;
    fill(LARGE);
    MPI_Comm_attach_buffer(WORLD, room, sizeof room);
    MPI_Bsend(out, LARGE, MPI_INT, right, 3, WORLD);
    memset(out, 0, sizeof out);
    MPI_Barrier(WORLD);
    MPI_Recv(in, LARGE, MPI_INT, left, 3, WORLD, &status), arrived(LARGE, 3);
    MPI_Comm_flush_buffer(WORLD);
    MPI_Comm_iflush_buffer(WORLD, &flush), MPI_Wait(&flush, MPI_STATUS_IGNORE);
    MPI_Comm_detach_buffer_c(WORLD, &address, &got), EQUAL(got, sizeof room);
}

static void the_sendrecv_family(void) {
    MPI_Request request;
    fill(LARGE);
    MPI_Sendrecv(out, LARGE, MPI_INT, right, 1, in, LARGE, MPI_INT, left, 1, WORLD, &status);
    arrived(LARGE, 1);
    memcpy(in, out, sizeof in);
    MPI_Sendrecv_replace(in, LARGE, MPI_INT, right, 2, left, 2, WORLD, &status), arrived(LARGE, 2);
    fill(LARGE);
    /* MPICH leaves the status of these two empty. */
    MPI_Isendrecv(out, LARGE, MPI_INT, right, 2, in, LARGE, MPI_INT, left, 2, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE), arrived(LARGE, 2);
    memcpy(in, out, sizeof in);
    MPI_Isendrecv_replace(in, LARGE, MPI_INT, right, 2, left, 2, WORLD, &request);
    for (int flag = 0; !flag;) MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
    arrived(LARGE, 2);
}

static void nobody(void) {
    EQUAL(status.MPI_SOURCE, MPI_PROC_NULL), EQUAL(status.MPI_TAG, MPI_ANY_TAG);
    EQUAL(count_of(&status, MPI_INT), 0);
    memset(&status, 1, sizeof status);
}

static void the_null_process(void) {
    MPI_Request request;
    MPI_Message message;
    int flag, last = rank == size - 1;
    MPI_Send(out, 5, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(in, 5, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status), nobody();
    MPI_Irecv(in, 5, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request), MPI_Wait(&request, &status),
        nobody();
    MPI_Iprobe(MPI_PROC_NULL, 0, WORLD, &flag, &status), CHECK(flag), nobody();
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, &status), nobody();
    CHECK(message == MPI_MESSAGE_NO_PROC);
    MPI_Mrecv(in, 5, MPI_INT, &message, &status), nobody(), CHECK(message == MPI_MESSAGE_NULL);
    fill(LARGE);
    MPI_Sendrecv(out, LARGE, MPI_INT, last ? MPI_PROC_NULL : right, 4, in, LARGE, MPI_INT,
                 rank ? left : MPI_PROC_NULL, 4, WORLD, &status);
    if (rank) arrived(LARGE, 4);
    else nobody();
}

static void probes(void) {
    MPI_Request sends[2], receive;
    MPI_Message first, second;
    int flag;
    fill(LARGE);
    MPI_Isend(out, LARGE, MPI_INT, right, 5, WORLD, &sends[0]);
    MPI_Isend(out, 3, MPI_INT, right, 6, WORLD, &sends[1]);
    MPI_Probe(MPI_ANY_SOURCE, 6, WORLD, &status), EQUAL(count_of(&status, MPI_INT), 3);
    EQUAL(count_of(&status, MPI_DOUBLE), MPI_UNDEFINED);
    MPI_Mprobe(left, MPI_ANY_TAG, WORLD, &first, &status), EQUAL(status.MPI_TAG, 5);
    MPI_Improbe(left, MPI_ANY_TAG, WORLD, &flag, &second, &status), CHECK(flag);
    MPI_Iprobe(left, MPI_ANY_TAG, WORLD, &flag, &status), CHECK(!flag);
    MPI_Mrecv(in, 3, MPI_INT, &second, &status), arrived(3, 6);
    MPI_Imrecv(in, LARGE, MPI_INT, &first, &receive), MPI_Wait(&receive, &status),
        arrived(LARGE, 5);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);

    MPI_Issend(out, 3, MPI_INT, rank, 5, WORLD, &sends[0]);
    MPI_Mprobe(rank, 5, WORLD, &first, &status), MPI_Imrecv(in, 3, MPI_INT, &first, &receive);
    MPI_Test(&receive, &flag, &status), CHECK(flag && in[0] == rank);
    MPI_Wait(&sends[0], &status);
}

static void persistent_requests(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int index;
    MPI_Recv_init(in, 9, MPI_INT, left, 7, WORLD, &requests[0]);
    MPI_Send_init(out, 9, MPI_INT, right, 7, WORLD, &requests[1]);
    MPI_Start(&requests[0]), MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], &status), CHECK(cancelled(&status));
    MPI_Barrier(WORLD);
    for (int round = 0; round < 5; round++) {
        fill(9);
        MPI_Startall(2, requests), MPI_Waitall(2, requests, statuses);
        status = statuses[0], arrived(9, 7);
    }
    MPI_Waitany(2, requests, &index, &status), EQUAL(index, MPI_UNDEFINED);
    EQUAL(status.MPI_SOURCE, MPI_ANY_SOURCE), EQUAL(status.MPI_TAG, MPI_ANY_TAG);
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

static void waits_and_tests(void) {
    MPI_Request requests[4] = {MPI_REQUEST_NULL};
    MPI_Status statuses[4];
    int index, flag, n, indices[4];
    for (int tag = 1; tag < 4; tag++)
        MPI_Irecv(&in[tag], 1, MPI_INT, left, tag, WORLD, &requests[tag]);
    MPI_Testany(4, requests, &index, &flag, &status), CHECK(!flag && index == MPI_UNDEFINED);
    MPI_Testsome(4, requests, &n, indices, statuses), EQUAL(n, 0);
    MPI_Barrier(WORLD);
    MPI_Send(out, 1, MPI_INT, right, 2, WORLD);
    for (flag = 0; !flag;) MPI_Request_get_status(requests[2], &flag, &status);
    MPI_Request_get_status_any(4, requests, &index, &flag, &status), CHECK(flag && index == 2);
    MPI_Request_get_status_some(4, requests, &n, indices, statuses),
        CHECK(n == 1 && indices[0] == 2);
    MPI_Request_get_status_all(4, requests, &flag, statuses), CHECK(!flag);
    MPI_Testall(4, requests, &flag, statuses), CHECK(!flag && requests[2] != MPI_REQUEST_NULL);
    MPI_Waitany(4, requests, &index, &status), CHECK(index == 2 && status.MPI_TAG == 2);
    MPI_Barrier(WORLD);
    MPI_Send(out, 1, MPI_INT, right, 3, WORLD);
    MPI_Waitsome(4, requests, &n, indices, statuses);
    CHECK(n == 1 && indices[0] == 3 && statuses[0].MPI_TAG == 3);
    MPI_Barrier(WORLD);
    MPI_Send(out, 1, MPI_INT, right, 1, WORLD);
    for (flag = 0; !flag;) MPI_Testall(4, requests, &flag, statuses);
    EQUAL(statuses[1].MPI_TAG, 1), EQUAL(statuses[0].MPI_TAG, MPI_ANY_TAG);
    MPI_Testany(4, requests, &index, &flag, &status), CHECK(flag && index == MPI_UNDEFINED);
    MPI_Waitsome(4, requests, &n, indices, statuses), EQUAL(n, MPI_UNDEFINED);
}

static void freed_requests_go_on(void) {
    MPI_Request request;
    int ack;
    fill(100);
    for (int i = 0; i < 100; i++)
        MPI_Irecv(&in[i], 1, MPI_INT, left, 8, WORLD, &request), MPI_Request_free(&request);
    for (int i = 0; i < 100; i++)
        MPI_Issend(&out[i], 1, MPI_INT, right, 8, WORLD, &request), MPI_Request_free(&request);
    MPI_Sendrecv(&rank, 1, MPI_INT, right, 8, &ack, 1, MPI_INT, left, 8, WORLD, &status);
    EQUAL(ack, left);
    /* Nothing but its data shows that a freed receive has ended. */
    for (int i = 0; i < 100; i++)
        while (((volatile int *)in)[i] != left + i) MPI_Iprobe(left, 0, WORLD, &ack, &status);
}

static void a_freed_send_is_delivered(void) {
    MPI_Request request;
    fill(LARGE);
    if (size < 2) return;
    if (rank == 0)
        MPI_Isend(out, LARGE, MPI_INT, 1, 9, WORLD, &request), MPI_Request_free(&request);
    if (rank == 1) MPI_Recv(in, LARGE, MPI_INT, 0, 9, WORLD, &status), arrived(LARGE, 9);
}

TESTS(every_mode, a_synchronous_send_waits_for_its_receive,
      a_buffered_send_frees_its_buffer_at_once, the_sendrecv_family, the_null_process, probes,
      persistent_requests, waits_and_tests, freed_requests_go_on, a_freed_send_is_delivered)
