/* What the C tests share. A failed check ends the job with its line. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static int rank, size, left, right;

#define EQUAL(got, wanted) equal((long long)(got), (long long)(wanted), #got, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define FAILS(call, wanted) equal(class_of(call), wanted, #call, __LINE__)

static inline void equal(long long got, long long wanted, const char *what, int line) {
    if (got == wanted) return;
    fprintf(stderr, "rank %d, line %d: %s is %lld, not %lld\n", rank, line, what, got, wanted);
    exit(1);
}

static inline int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static inline int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline int cancelled(const MPI_Status *status) {
    int flag;
    MPI_Test_cancelled(status, &flag);
    return flag;
}

static inline void start(int level) {
    int provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    EQUAL(provided, level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
}

/* Runs each test on every rank, one after the other. Any argument asks for MPI_THREAD_MULTIPLE. */
#define TESTS(...)                                                                                 \
    int main(int argc, char **argv) {                                                              \
        void (*tests[])(void) = {__VA_ARGS__};                                                     \
        start(argc > 1 && argv[1] ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);                      \
        for (int i = 0; i < COUNT(tests); i++) {                                                   \
            tests[i]();                                                                            \
            MPI_Barrier(WORLD);                                                                    \
        }                                                                                          \
        return MPI_Finalize();                                                                     \
    }
