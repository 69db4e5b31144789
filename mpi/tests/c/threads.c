/* MPI_THREAD_MULTIPLE: threads that exchange at once, and one that cancels another's wait. */
#include <pthread.h>
#include <unistd.h>

#include "check.h"

enum { THREADS = 4, ROUNDS = 100, LENGTH = 9000 };

static void *exchange(void *argument) {
    MPI_Comm comm = argument;
    int out[2 * LENGTH], in[LENGTH], flag, index, me = MPI_Comm_toint(comm) % 1000;
    MPI_Is_thread_main(&flag), CHECK(!flag);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Request requests[2];
        MPI_Datatype type;
        int n = round % 3 ? 2 : LENGTH, position = 0, packed[2];
        out[0] = out[2 * n - 2] = round;
        MPI_Type_vector(n, 1, 2, MPI_INT, &type), MPI_Type_commit(&type);
        MPI_Irecv(in, n, MPI_INT, left, round, comm, &requests[0]);
        MPI_Isend(out, 1, type, right, round, comm, &requests[1]);
        MPI_Type_free(&type);
        MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE), EQUAL(in[n - 1], round);
        MPI_Pack(&me, 1, MPI_INT, packed, sizeof packed, &position, comm), EQUAL(packed[0], me);
        MPI_Allreduce(&round, &flag, 1, MPI_INT, MPI_SUM, comm), EQUAL(flag, round * size);
    }
    return NULL;
}

static void *cancel_soon(void *argument) {
    MPI_Request request = argument;
    usleep(50000);
    MPI_Cancel(&request);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    MPI_Comm comms[THREADS];
    MPI_Request request;
    MPI_Status status;
    start(MPI_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &comms[i]);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, exchange, comms[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    MPI_Irecv(NULL, 0, MPI_INT, left, 0, WORLD, &request);
    pthread_create(&threads[0], NULL, cancel_soon, request);
    MPI_Wait(&request, &status), CHECK(cancelled(&status));
    pthread_join(threads[0], NULL);
    return MPI_Finalize();
}
