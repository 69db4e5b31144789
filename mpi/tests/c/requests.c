/* Seeded mixes of starting and ending requests. However they are grouped and ordered, each must keep
   its own handle, bytes and status. Every rank talks to itself, so every outcome is known. */
#include "check.h"

enum { MOST = 10000, LONGEST = 4, UNTOUCHED = -1, LAST_TAG = 30000 };

typedef struct {
    MPI_Request handle;
    int sending, tag, room, length, in[LONGEST + 1], out[LONGEST];
} Open;

/* Oldest first. */
static Open *opened[MOST];
static int count, next_tag;
static uint64_t state = 1;
static MPI_Comm comms[3];

static int below(int bound) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % (unsigned)bound);
}

static Open *add(void) {
    Open *it = opened[count++] = calloc(1, sizeof *it);
    memset(it->in, UNTOUCHED, sizeof it->in);
    return it;
}

/* Starts a receive and its message. If `varied`, some are too short, wild, or off the world. */
static void start_pair(int varied) {
    MPI_Comm comm = comms[varied ? below(COUNT(comms)) : 0];
    int me, from;
    MPI_Comm_rank(comm, &me);
    from = varied && !below(4) ? MPI_ANY_SOURCE : me;
    Open *it = add();
    it->tag = next_tag++ % LAST_TAG, it->length = 1 + below(LONGEST);
    it->room = varied && !below(8) ? it->length - 1 : LONGEST;
    for (int i = 0; i < it->length; i++) it->out[i] = 10 * it->tag + i;
    EQUAL(MPI_Irecv(it->in, it->room, MPI_INT, from, it->tag, comm, &it->handle), MPI_SUCCESS);
    int kind = varied ? below(8) : 7;
    if (kind > 1) {
        MPI_Send(it->out, it->length, MPI_INT, me, it->tag, comm);
        return;
    }
    Open *send = add();
    send->sending = 1;
    memcpy(send->out, it->out, sizeof it->out);
    (kind ? MPI_Isend : MPI_Issend)(send->out, it->length, MPI_INT, me, it->tag, comm, &send->handle);
}

static int error_of(const Open *it) { return it->room < it->length ? MPI_ERR_TRUNCATE : MPI_SUCCESS; }

static void check_ended(Open *it, const MPI_Status *status) {
    int moved = it->room < it->length ? it->room : it->length, flag;
    for (int i = 0; i <= LONGEST; i++) EQUAL(it->in[i], i < moved ? 10 * it->tag + i : UNTOUCHED);
    if (status) {
        EQUAL(status->MPI_TAG, it->sending ? MPI_ANY_TAG : it->tag);
        EQUAL(count_of(status, MPI_INT), moved);
        EQUAL(cancelled(status), 0);
    }
    /* Rarely, because asking changes how the other requests are kept. */
    if (!it->sending && !below(64))
        FAILS(MPI_Request_get_status(it->handle, &flag, MPI_STATUS_IGNORE), MPI_ERR_REQUEST);
    free(it);
}

/* Ends `n` requests from `first` on with one MPI_Waitall. */
static void wait_all(int first, int n) {
    static MPI_Request handles[MOST + 1];
    static MPI_Status statuses[MOST + 1];
    int failing = 0, ignore = !below(4), null_at = below(8) ? n : below(n + 1);
    Open **some = opened + first;
    for (int i = 0; i < n; i++) handles[i + (i >= null_at)] = some[i]->handle, failing |= error_of(some[i]);
    handles[null_at] = MPI_REQUEST_NULL;
    memset(statuses, 7, (n + 1) * sizeof *statuses);
    FAILS(MPI_Waitall(n + (null_at < n), handles, ignore ? MPI_STATUSES_IGNORE : statuses),
          failing ? MPI_ERR_IN_STATUS : MPI_SUCCESS);
    for (int i = 0; i < n; i++) {
        int at = i + (i >= null_at);
        CHECK(handles[at] == MPI_REQUEST_NULL);
        if (failing && !ignore) EQUAL(statuses[at].MPI_ERROR, error_of(some[i]));
        check_ended(some[i], ignore ? NULL : &statuses[at]);
    }
    memmove(some, some + n, (count - first - n) * sizeof *some);
    count -= n;
}

static void wait_one(int at) {
    MPI_Request handle = opened[at]->handle;
    MPI_Status status;
    FAILS(MPI_Wait(&handle, &status), error_of(opened[at]));
    check_ended(opened[at], &status);
    memmove(opened + at, opened + at + 1, (--count - at) * sizeof *opened);
}

static void open_comms(void) {
    comms[0] = WORLD, comms[1] = MPI_COMM_SELF;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_dup(MPI_COMM_SELF, &comms[2]);
}

static void random_steps(void) {
    for (int step = 0; step < 20000; step++) {
        int varied = step / 100 % 2, at = below(count + 1);
        switch (count ? below(16) : 0) {
        default:
            for (int n = below(8); n-- && count < 200;) start_pair(varied);
            break;
        case 8: case 9: wait_all(0, count); break;
        case 10: case 11: wait_all(0, at); break;
        case 12: wait_all(at, below(count - at + 1)); break;
        case 13: wait_one(at % count); break;
        case 14: {
            Open *last = opened[count - 1];
            opened[count - 1] = opened[at % count], opened[at % count] = last;
            break;
        }
        case 15: MPI_Comm_free(&comms[2]), MPI_Comm_dup(MPI_COMM_SELF, &comms[2]);
        }
    }
    wait_all(0, count);
}

static void thousands_at_once(void) {
    for (int round = 0; round < 3; round++) {
        while (count < MOST - 1) start_pair(round == 1);
        wait_all(0, count);
    }
}

/* The next window is posted before the last is waited for. */
static void overlapping_windows(void) {
    for (int round = 0; round < 100; round++) {
        int before = count;
        for (int i = 0; i < 16; i++) start_pair(0);
        wait_all(0, before);
    }
    wait_all(0, count);
}

/* MPI_Waitall does not wait for a receive that it was not given. */
static void later_receive_stays(void) {
    MPI_Request later;
    MPI_Status status;
    int word = 0;
    start_pair(0);
    MPI_Irecv(&word, 1, MPI_INT, rank, LAST_TAG, WORLD, &later);
    wait_all(0, 1), wait_all(0, 0);
    MPI_Cancel(&later);
    EQUAL(MPI_Waitall(1, &later, &status), MPI_SUCCESS);
    EQUAL(cancelled(&status), 1);
}

static void ended_handle_is_not_the_next_request(void) {
    start_pair(0);
    MPI_Request ended = opened[0]->handle;
    wait_all(0, 1), start_pair(0);
    FAILS(MPI_Waitall(1, &ended, MPI_STATUSES_IGNORE), MPI_ERR_REQUEST);
    wait_all(0, 1);
}

TESTS(open_comms, random_steps, thousands_at_once, overlapping_windows, later_receive_stays,
      ended_handle_is_not_the_next_request)
