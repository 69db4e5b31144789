/* Groups, communicators and their attributes. It needs three ranks or more. */
#include "check.h"

static MPI_Group everyone;

static void is(MPI_Group group, int n, const int *members) {
    int got, place = MPI_UNDEFINED;
    MPI_Group_size(group, &got), EQUAL(got, n);
    for (int i = 0; i < n; i++) {
        MPI_Group_translate_ranks(group, 1, &i, everyone, &got), EQUAL(got, members[i]);
        if (members[i] == rank) place = i;
    }
    MPI_Group_rank(group, &got), EQUAL(got, place);
}

static void groups(void) {
    MPI_Group a, b, c;
    int result;
    MPI_Comm_group(WORLD, &everyone);
    MPI_Group_incl(everyone, 2, (int[]){2, 0}, &a), is(a, 2, (int[]){2, 0});
    MPI_Group_range_incl(everyone, 1, (int[][3]){{1, 0, -1}}, &b), is(b, 2, (int[]){1, 0});
    MPI_Group_union(a, b, &c), is(c, 3, (int[]){2, 0, 1});
    MPI_Group_compare(c, everyone, &result), EQUAL(result, size == 3 ? MPI_SIMILAR : MPI_UNEQUAL);
    MPI_Group_intersection(a, b, &c), is(c, 1, (int[]){0});
    MPI_Group_difference(a, b, &c), is(c, 1, (int[]){2});
    MPI_Group_excl(a, 1, (int[]){0}, &c), is(c, 1, (int[]){0});
    MPI_Group_range_excl(a, 1, (int[][3]){{0, 1, 1}}, &c);
    MPI_Group_compare(c, MPI_GROUP_EMPTY, &result), EQUAL(result, MPI_IDENT);
    MPI_Group_free(&c), MPI_Group_free(&a), CHECK(a == MPI_GROUP_NULL);
}

/* Checks this rank's place, and that a ring of messages names its senders by their places. */
static void works(MPI_Comm comm, int place, int members) {
    MPI_Status status;
    int got;
    MPI_Comm_rank(comm, &got), EQUAL(got, place);
    MPI_Comm_size(comm, &got), EQUAL(got, members);
    MPI_Sendrecv(&place, 1, MPI_INT, (place + 1) % members, 0, &got, 1, MPI_INT, MPI_ANY_SOURCE, 0,
                 comm, &status);
    EQUAL(got, (place + members - 1) % members), EQUAL(status.MPI_SOURCE, got);
    MPI_Allreduce(&place, &got, 1, MPI_INT, MPI_MAX, comm), EQUAL(got, members - 1);
    if (comm != MPI_COMM_SELF) MPI_Comm_free(&comm), CHECK(comm == MPI_COMM_NULL);
}

static int compared(MPI_Comm comm) {
    int result;
    MPI_Comm_compare(WORLD, comm, &result);
    return result;
}

static void making(void) {
    MPI_Comm comm;
    MPI_Group group;
    EQUAL(compared(WORLD), MPI_IDENT), EQUAL(compared(MPI_COMM_SELF), MPI_UNEQUAL);
    works(MPI_COMM_SELF, 0, 1);
    MPI_Comm_dup(WORLD, &comm), EQUAL(compared(comm), MPI_CONGRUENT), works(comm, rank, size);
    MPI_Comm_split(WORLD, 0, -rank, &comm), EQUAL(compared(comm), MPI_SIMILAR);
    works(comm, size - 1 - rank, size);
    MPI_Comm_split(WORLD, rank % 2, 0, &comm), works(comm, rank / 2, (size + 1 - rank % 2) / 2);
    MPI_Comm_split_type(WORLD, rank ? MPI_COMM_TYPE_SHARED : MPI_UNDEFINED, 0, MPI_INFO_NULL,
                        &comm);
    if (rank) works(comm, rank - 1, size - 1);
    else CHECK(comm == MPI_COMM_NULL);
    MPI_Group_incl(everyone, 2, (int[]){2, 0}, &group);
    MPI_Comm_create(WORLD, group, &comm);
    if (rank == 0 || rank == 2) works(comm, rank == 0, 2);
    else CHECK(comm == MPI_COMM_NULL);
    MPI_Comm_dup(WORLD, &comm), works(comm, rank, size);
}

static void messages_keep_to_their_communicator(void) {
    MPI_Comm comm;
    MPI_Request requests[2];
    int got[2], flag;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Irecv(&got[0], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &requests[0]);
    MPI_Sendrecv(&rank, 1, MPI_INT, right, 0, &got[1], 1, MPI_INT, left, 0, WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Bcast(&got[1], 1, MPI_INT, 0, comm);
    MPI_Test(&requests[0], &flag, MPI_STATUS_IGNORE), CHECK(!flag);
    MPI_Barrier(comm);
    MPI_Isend(&rank, 1, MPI_INT, right, 0, comm, &requests[1]);
    MPI_Comm_free(&comm);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE), EQUAL(got[0], left);
}

static void names(void) {
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Comm comm;
    int n;
    MPI_Comm_get_name(WORLD, name, &n), CHECK(!strcmp(name, "MPI_COMM_WORLD") && n == 14);
    MPI_Comm_dup(WORLD, &comm), MPI_Comm_get_name(comm, name, &n), EQUAL(n, 0);
    MPI_Comm_set_name(comm, "halo"), MPI_Comm_get_name(comm, name, &n),
        CHECK(!strcmp(name, "halo"));
    CHECK(MPI_Comm_fromint(MPI_Comm_toint(comm)) == comm);
    MPI_Comm_free(&comm);
}

static int next(MPI_Comm comm, int key, void *state, void *value, void *copy, int *flag) {
    *(char **)copy = (char *)value + 1, *flag = 1;
    return MPI_SUCCESS;
}

static int add_up(MPI_Comm comm, int key, void *value, void *sum) {
    *(intptr_t *)sum += (intptr_t)value;
    return MPI_SUCCESS;
}

static void attributes(void) {
    MPI_Comm comm, copy;
    intptr_t deleted = 0, value;
    int key, uncopied, flag;
    MPI_Comm_create_keyval(next, add_up, &key, &deleted);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &uncopied, NULL);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_attr(comm, uncopied, NULL), MPI_Comm_set_attr(comm, key, (void *)1);
    MPI_Comm_set_attr(comm, key, (void *)10), EQUAL(deleted, 1);
    MPI_Comm_dup(comm, &copy);
    MPI_Comm_get_attr(copy, key, &value, &flag), CHECK(flag && value == 11);
    MPI_Comm_get_attr(copy, uncopied, &value, &flag), CHECK(!flag);
    MPI_Comm_delete_attr(copy, key), EQUAL(deleted, 12);
    MPI_Comm_free_keyval(&key), EQUAL(key, MPI_KEYVAL_INVALID);
    MPI_Comm_free(&comm), MPI_Comm_free(&copy), EQUAL(deleted, 22);
}

TESTS(groups, making, messages_keep_to_their_communicator, names, attributes)
