/* Ends in the way that its argument names. Rank 1 does it, while rank 0 waits for a message. */
#include <signal.h>

#include "check.h"

int main(int argc, char **argv) {
#define IS(name) (argc > 1 && !strcmp(argv[1], name))
    if (IS("early")) MPI_Barrier(WORLD);
    start(MPI_THREAD_SINGLE);
    if (IS("killed")) MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 1) {
        printf("last words");
        if (IS("abort")) MPI_Abort(WORLD, 42);
        if (IS("fatal")) MPI_Send(&rank, 1, MPI_INT, 7, 0, WORLD);
        if (IS("unsupported")) MPI_Win_fence(0, MPI_WIN_NULL);
        if (IS("killed")) raise(SIGKILL);
        if (IS("unreceived")) MPI_Send(&rank, 1, MPI_INT, 0, 5, WORLD);
    } else if (IS("killed")) {
        FAILS(MPI_Recv(&size, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_PROC_ABORTED);
        FAILS(MPI_Finalize(), MPI_ERR_PROC_ABORTED);
        MPI_Finalized(&size), CHECK(size);
        return puts("survived") < 0;
    } else if (!IS("unreceived") && !IS("late")) {
        MPI_Recv(&size, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Finalize();
    if (IS("late")) MPI_Barrier(WORLD);
}
