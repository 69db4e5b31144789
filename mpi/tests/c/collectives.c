/* Every collective from every root, in place and not, with small and large blocks. */
#include <complex.h>
#include <stdbool.h>

#include "check.h"

enum { LARGE = 20000, MOST_RANKS = 8, ROOM = (LARGE + MOST_RANKS * 3) * MOST_RANKS };
static int one[LARGE + MOST_RANKS * 2], all[ROOM], other[ROOM], counts[MOST_RANKS],
    places[MOST_RANKS];

static int value(int from, int to, int i) { return from * 1000003 + to * 10007 + i; }

static void fill(int *block, int n, int from, int to) {
    for (int i = 0; i < n; i++) block[i] = value(from, to, i);
}

static void holds(const int *block, int n, int from, int to) {
    for (int i = 0; i < n; i++) EQUAL(block[i], value(from, to, i));
}

/* With `v`, the blocks differ in length, and lie backwards with gaps. */
static void cut(int n, int v, int extra) {
    memset(all, 0, sizeof all), memset(one, 0, sizeof one);
    for (int r = 0; r < size; r++)
        counts[r] = v ? n + r + extra : n, places[r] = v ? (size - 1 - r) * (n + 3 * size) : r * n;
}

static void rooted(int n, int v, int in_place, int root) {
    cut(n, v, 0);
    void *own = in_place && rank == root ? MPI_IN_PLACE : one;
    int *blocks = rank == root ? all : NULL, mine = counts[rank];
    fill(own == one ? one : all + places[rank], mine, rank, root);
    if (v) MPI_Gatherv(own, mine, MPI_INT, blocks, counts, places, MPI_INT, root, WORLD);
    else MPI_Gather(own, n, MPI_INT, blocks, n, MPI_INT, root, WORLD);
    for (int r = 0; blocks && r < size; r++) holds(all + places[r], counts[r], r, root);
    memset(one, 0, sizeof one);
    if (v) MPI_Scatterv(blocks, counts, places, MPI_INT, own, mine, MPI_INT, root, WORLD);
    else MPI_Scatter_c(blocks, n, MPI_INT, own, n, MPI_INT, root, WORLD);
    if (own == one) holds(one, mine, rank, root);

    fill(one, n, rank, 0), MPI_Bcast(one, n, MPI_INT, root, WORLD), holds(one, n, root, 0);
    fill(own == one ? one : all, n, rank, 0);
    MPI_Reduce(own, blocks, n, MPI_INT, MPI_MAX, root, WORLD);
    if (blocks) holds(all, n, size - 1, 0);
}

static void unrooted(int n, int v, int in_place) {
    cut(n, v, 0);
    fill(in_place ? all + places[rank] : one, counts[rank], rank, 0);
    void *own = in_place ? MPI_IN_PLACE : one, *from = in_place ? MPI_IN_PLACE : other;
    if (v) MPI_Allgatherv(own, counts[rank], MPI_INT, all, counts, places, MPI_INT, WORLD);
    else MPI_Allgather(own, n, MPI_INT, all, n, MPI_INT, WORLD);
    for (int r = 0; r < size; r++) holds(all + places[r], counts[r], r, 0);

    cut(n, v, rank);
    for (int r = 0; r < size; r++) fill((in_place ? all : other) + places[r], counts[r], rank, r);
    if (v) MPI_Alltoallv(from, counts, places, MPI_INT, all, counts, places, MPI_INT, WORLD);
    else MPI_Alltoall(from, n, MPI_INT, all, n, MPI_INT, WORLD);
    for (int r = 0; r < size; r++) holds(all + places[r], counts[r], r, rank);

    fill(in_place ? all : one, n, rank, 0);
    MPI_Allreduce(own, all, n, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < n; i++) EQUAL(all[i], value(size * (size - 1) / 2, 0, size * i));
}

static void movement(void) {
    int lengths[] = {0, 3, LARGE};
    for (int l = 0; l < COUNT(lengths); l++)
        for (int form = 0; form < 4; form++) {
            unrooted(lengths[l], form & 1, form >> 1);
            for (int root = 0; root < size; root++) rooted(lengths[l], form & 1, form >> 1, root);
        }
}

static void blocks_are_placed_by_extent(void) {
    MPI_Datatype rows, column;
    MPI_Type_vector(3, 1, size, MPI_INT, &rows);
    MPI_Type_create_resized(rows, 0, sizeof(int), &column), MPI_Type_commit(&column);
    fill(one, 3, rank, 0);
    MPI_Allgather(one, 3, MPI_INT, all, 1, column, WORLD);
    for (int i = 0; i < 3 * size; i++) EQUAL(all[i], value(i % size, 0, i / size));
    MPI_Type_free(&rows), MPI_Type_free(&column);
}

/* Rank r gives `term`; the result must be what C makes of `step` over the ranks in turn. */
#define FOLDS(type, datatype, op, term, step)                                                      \
    do {                                                                                           \
        int r = rank;                                                                              \
        type mine = (term), got, a;                                                                \
        MPI_Allreduce(&mine, &got, 1, datatype, op, WORLD);                                        \
        for (r = 0, a = (term), r = 1; r < size; r++) {                                            \
            type b = (term);                                                                       \
            a = (step);                                                                            \
        }                                                                                          \
        CHECK(got == a);                                                                           \
    } while (0)

#define REAL(type, datatype)                                                                       \
    FOLDS(type, datatype, MPI_SUM, r * 3 - 4, a + b);                                              \
    FOLDS(type, datatype, MPI_PROD, r % 3 + 2, a * b);                                             \
    FOLDS(type, datatype, MPI_MIN, 1 - r, a < b ? a : b);                                          \
    FOLDS(type, datatype, MPI_MAX, 1 - r, a > b ? a : b)

#define INTEGER(type, datatype)                                                                    \
    REAL(type, datatype);                                                                          \
    FOLDS(type, datatype, MPI_BAND, ~(1 << r), a &b);                                              \
    FOLDS(type, datatype, MPI_BOR, 3 << r, a | b);                                                 \
    FOLDS(type, datatype, MPI_BXOR, 3 << r, a ^ b);                                                \
    FOLDS(type, datatype, MPI_LAND, r + 1, a && b);                                                \
    FOLDS(type, datatype, MPI_LOR, r & 2, a || b);                                                 \
    FOLDS(type, datatype, MPI_LXOR, r, !a != !b)

#define LOCATES(type, datatype)                                                                    \
    do {                                                                                           \
        struct {                                                                                   \
            type value;                                                                            \
            int index;                                                                             \
        } mine[2] = {{rank / 2, rank}, {-rank, rank}}, got[2];                                     \
        MPI_Allreduce(mine, got, 2, datatype, MPI_MINLOC, WORLD);                                  \
        CHECK(got[0].index == 0 && got[1].index == size - 1 && got[1].value == 1 - size);          \
        MPI_Allreduce(mine, got, 2, datatype, MPI_MAXLOC, WORLD);                                  \
        CHECK(got[0].index == (size - 1) / 2 * 2 && got[1].index == 0);                            \
    } while (0)

static void predefined_operations(void) {
    INTEGER(signed char, MPI_SIGNED_CHAR);
    INTEGER(unsigned char, MPI_UNSIGNED_CHAR);
    INTEGER(short, MPI_SHORT);
    INTEGER(uint16_t, MPI_UINT16_T);
    INTEGER(int, MPI_INT);
    INTEGER(unsigned, MPI_UNSIGNED);
    INTEGER(long, MPI_LONG);
    INTEGER(uint64_t, MPI_UINT64_T);
    REAL(float, MPI_FLOAT);
    REAL(double, MPI_DOUBLE);
    FOLDS(bool, MPI_C_BOOL, MPI_LXOR, r % 2, a != b);
    FOLDS(unsigned char, MPI_BYTE, MPI_BOR, 1 << r, a | b);
    FOLDS(float complex, MPI_C_FLOAT_COMPLEX, MPI_SUM, r + 2 * I, a + b);
    FOLDS(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, r + 2 * I, a * b);
    LOCATES(short, MPI_SHORT_INT);
    LOCATES(int, MPI_2INT);
    LOCATES(long, MPI_LONG_INT);
    LOCATES(float, MPI_FLOAT_INT);
    LOCATES(double, MPI_DOUBLE_INT);
#ifdef __x86_64__
    REAL(long double, MPI_LONG_DOUBLE);
    FOLDS(long double, MPI_LONG_DOUBLE, MPI_SUM, r ? 0x1p-60L : 1, a + b);
    FOLDS(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, MPI_PROD, r + 2 * I, a * b);
    LOCATES(long double, MPI_LONG_DOUBLE_INT);
#endif
}

/* Joins decimal numbers, each an int and, two ints on, its power of ten. It does not commute. */
static void join(void *before, void *after, int *n, MPI_Datatype *type) {
    int *a = before, *b = after;
    for (int i = 0; i < 3 * *n; i += 3) b[i] += a[i] * b[i + 2], b[i + 2] *= a[i + 2];
}

static void an_operation_of_the_program(void) {
    int mine[6] = {rank + 1, 0, 10, 9, 0, 10}, got[6] = {0, -1, 0, 0, -1, 0}, digits = 0, flag;
    MPI_Datatype type;
    MPI_Op op;
    for (int r = 0; r < size; r++) digits = digits * 10 + r + 1;
    MPI_Type_vector(2, 1, 2, MPI_INT, &type), MPI_Type_commit(&type);
    MPI_Op_create(join, 0, &op), MPI_Op_commutative(op, &flag), CHECK(!flag);
    MPI_Reduce(mine, got, 2, type, op, size - 1, WORLD);
    if (rank == size - 1) CHECK(got[0] == digits && got[1] == -1 && got[3] == got[5] - 1);
    MPI_Reduce_local(mine, mine + 3, 1, type, op), EQUAL(mine[3], (rank + 1) * 10 + 9);
    MPI_Op_free(&op), MPI_Type_free(&type);
}

TESTS(movement, blocks_are_placed_by_extent, predefined_operations, an_operation_of_the_program)
