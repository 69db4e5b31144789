/* A random program of datatypes, messages and errors, made from the seed in its argument. It prints
 * the library's name, and then only what the standard fixes, so any two libraries must agree.
 * Every rank draws the same numbers, and so knows what the others do. */
#include <stdarg.h>

#include "check.h"

enum { ROUNDS = 40, MOST_MESSAGES = 10, LOG_BYTES = 1 << 20 };

static uint64_t state;
static char log_text[LOG_BYTES];
static int logged;

static int below(int n) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % n;
}

static void observe(const char *format, ...) {
    va_list values;
    va_start(values, format);
    logged += vsnprintf(log_text + logged, LOG_BYTES - logged, format, values);
    va_end(values);
    CHECK(logged < LOG_BYTES);
}

static unsigned hash(const unsigned char *bytes, size_t n) {
    unsigned sum = 2166136261u;
    while (n--) sum = (sum ^ *bytes++) * 16777619u;
    return sum;
}

static MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return extent;
}

/* A datatype of `basic` elements that names no byte twice, even when repeated. */
static MPI_Datatype random_type(MPI_Datatype basic, int depth) {
    MPI_Datatype type, old, olds[3];
    if (depth == 0) return MPI_Type_dup(basic, &type), type;
    old = random_type(basic, below(depth));
    MPI_Aint unit = extent_of(basic), extent = extent_of(old), lower, bytes[3];
    int n = 1 + below(3), len = 1 + below(3), sign = below(4) ? 1 : -1, turn = below(n);
    int lengths[3], places[3], sides[3], next = below(5) - 2;
    for (int i = 0; i < n; i++) {
        int k = (i + turn) % n;
        lengths[k] = 1 + below(len), places[k] = next, bytes[k] = next * extent, olds[k] = old;
        next += len + below(3);
    }
    switch (below(10)) {
    case 0: MPI_Type_contiguous(n, old, &type); break;
    case 1: MPI_Type_vector(n, len, sign * (len + below(3)), old, &type); break;
    case 2:
        MPI_Type_create_hvector(n, len, sign * (len * extent + unit * below(3)), old, &type);
        break;
    case 3: MPI_Type_indexed(n, lengths, places, old, &type); break;
    case 4: MPI_Type_create_hindexed(n, lengths, bytes, old, &type); break;
    case 5: MPI_Type_create_indexed_block(n, len, places, old, &type); break;
    case 6: MPI_Type_create_hindexed_block(n, len, bytes, old, &type); break;
    case 7: MPI_Type_create_struct(n, lengths, bytes, olds, &type); break;
    case 8:
        MPI_Type_get_extent(old, &lower, &extent), lower -= unit * turn;
        MPI_Type_create_resized(old, lower, extent + unit * (turn + below(3)), &type);
        break;
    default:
        for (int i = 0; i < n; i++)
            places[i] = below(2), sides[i] = places[i] + lengths[i] + below(2);
        MPI_Type_create_subarray(n, sides, lengths, places,
                                 sign > 0 ? MPI_ORDER_C : MPI_ORDER_FORTRAN, basic, &type);
    }
    MPI_Type_free(&old);
    return type;
}

/* One side of a message. Only the rank that owns it has memory for it. */
struct side {
    MPI_Datatype type;
    int count, bytes;
    unsigned char *memory, *base;
    size_t span;
};

static struct side random_side(MPI_Datatype basic, int at_least, int owner) {
    struct side side = {.type = random_type(basic, below(4))};
    MPI_Aint lower, extent, true_lower, true_extent;
    int each, salt = below(256);
    MPI_Type_commit(&side.type), MPI_Type_size(side.type, &each);
    side.count = (at_least + each - 1) / each, side.bytes = side.count * each;
    if (owner != rank) return side;
    MPI_Type_get_extent(side.type, &lower, &extent);
    MPI_Type_get_true_extent(side.type, &true_lower, &true_extent);
    observe("type: size %d, bounds %ld+%ld, data %ld+%ld\n", each, lower, extent, true_lower,
            true_extent);
    side.span = true_extent + side.count * extent + 64;
    side.memory = malloc(side.span), side.base = side.memory + 32 - true_lower;
    for (size_t i = 0; i < side.span; i++) side.memory[i] = i * 7 + (i >> 8) + salt;
    return side;
}

struct message {
    int from, to, tag, mode, any_tag, style, too_long;
    MPI_Datatype basic;
    struct side out, in;
    MPI_Status status;
    int code;
};

static struct message random_message(void) {
    MPI_Datatype basics[] = {MPI_BYTE, MPI_SHORT, MPI_INT, MPI_DOUBLE};
    int scales[] = {2, 100, 100, 10000, 200000};
    struct message m = {.basic = basics[below(4)]};
    m.from = below(size), m.to = below(size), m.tag = below(3), m.mode = below(5);
    m.any_tag = !below(3), m.style = below(4);
    m.out = random_side(m.basic, below(scales[below(5)]), m.from);
    int room = below(8) ? m.out.bytes + below(2) * below(50) : m.out.bytes / 2;
    m.in = random_side(m.basic, room, m.to);
    m.too_long = m.out.bytes > m.in.bytes;
    return m;
}

static void send(struct message *m, MPI_Comm comm, MPI_Request *request) {
    int (*calls[])(const void *, int, MPI_Datatype, int, int, MPI_Comm,
                   MPI_Request *) = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Send_init};
    if (m->mode == 4) {
        int position = 0;
        unsigned char *packed = malloc(m->out.bytes + 1);
        MPI_Pack(m->out.base, m->out.count, m->out.type, packed, m->out.bytes, &position, comm);
        free(m->out.memory), m->out.memory = packed, m->out.span = position;
        EQUAL(MPI_Isend(packed, position, MPI_PACKED, m->to, m->tag, comm, request), MPI_SUCCESS);
        return;
    }
    EQUAL(calls[m->mode](m->out.base, m->out.count, m->out.type, m->to, m->tag, comm, request),
          MPI_SUCCESS);
    if (m->mode == 3) MPI_Start(request);
}

/* Receives are made in the order of the sends, so a wildcard has only one message to match. */
static void receive(struct message *m, int source, int may_block, MPI_Comm comm,
                    MPI_Request *request) {
    int tag = m->any_tag ? MPI_ANY_TAG : m->tag;
    MPI_Message found;
    switch (may_block ? m->style : 0) {
    case 0: MPI_Irecv(m->in.base, m->in.count, m->in.type, source, tag, comm, request); break;
    case 1:
        MPI_Probe(source, tag, comm, &m->status);
        observe("probe: tag %d, %d elements\n", m->status.MPI_TAG, count_of(&m->status, m->basic));
        /* fall through */
    case 2:
        m->code = MPI_Recv(m->in.base, m->in.count, m->in.type, source, tag, comm, &m->status);
        break;
    default:
        MPI_Mprobe(source, tag, comm, &found, &m->status);
        MPI_Imrecv(m->in.base, m->in.count, m->in.type, &found, request);
    }
}

static void complete(struct message *messages, int n, MPI_Request *requests, int how) {
    MPI_Status statuses[MOST_MESSAGES];
    for (;;) {
        int indices[MOST_MESSAGES], ended = 1, flag = 1, code;
        if (how == 0) code = MPI_Waitany(n, requests, indices, statuses);
        else if (how == 1) code = MPI_Testany(n, requests, indices, &flag, statuses);
        else
            code = (how == 2 ? MPI_Waitsome : MPI_Testsome)(n, requests, &ended, indices, statuses);
        if (!flag) continue;
        if ((how < 2 ? indices[0] : ended) == MPI_UNDEFINED) return;
        for (int i = 0; i < ended; i++) {
            messages[indices[i]].status = statuses[i];
            messages[indices[i]].code =
                class_of(code) == MPI_ERR_IN_STATUS ? statuses[i].MPI_ERROR : code;
        }
    }
}

static void traffic(MPI_Comm comm) {
    struct message messages[MOST_MESSAGES];
    MPI_Request sends[MOST_MESSAGES], receives[MOST_MESSAGES];
    int n = 1 + below(MOST_MESSAGES), posted_first = below(2), how = below(4), wild = below(2),
        senders = 0;
    for (int i = 0; i < n; i++) {
        messages[i] = random_message(), sends[i] = receives[i] = MPI_REQUEST_NULL;
        if (messages[i].to == rank) senders |= 1 << messages[i].from;
    }
    wild = wild && !(senders & (senders - 1));
    for (int phase = 0; phase < 2; phase++) {
        for (int i = 0; i < n; i++) {
            struct message *m = &messages[i];
            /* MPICH 5.0.2 misses the truncation of a message that waited for a wildcard receive. */
            int source = wild && (posted_first || !m->too_long) ? MPI_ANY_SOURCE : m->from;
            if (phase == posted_first && m->from == rank) send(m, comm, &sends[i]);
            if (phase != posted_first && m->to == rank)
                receive(m, source, !posted_first, comm, &receives[i]);
        }
        if (phase == 0) MPI_Barrier(comm);
    }
    complete(messages, n, receives, how);
    EQUAL(MPI_Waitall(n, sends, MPI_STATUSES_IGNORE), MPI_SUCCESS);
    for (struct message *m = messages; m < messages + n; m++) {
        if (sends[m - messages] != MPI_REQUEST_NULL) MPI_Request_free(&sends[m - messages]);
        if (m->to == rank) {
            observe("receive: class %d, source %d, tag %d\n", class_of(m->code),
                    m->status.MPI_SOURCE, m->status.MPI_TAG);
            EQUAL(class_of(m->code), m->too_long ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
        }
        if (m->to == rank && !m->too_long) {
            int elements;
            MPI_Get_elements(&m->status, m->in.type, &elements);
            observe("count %d, %d elements, bytes %08x\n", count_of(&m->status, m->in.type),
                    elements, hash(m->in.memory, m->in.span));
        }
        if (m->from == rank) observe("sent %08x\n", hash(m->out.memory, m->out.span));
        free(m->out.memory), free(m->in.memory), MPI_Type_free(&m->out.type),
            MPI_Type_free(&m->in.type);
    }
    MPI_Barrier(comm);
}

/* A call with one bad argument. */
static void mistake(MPI_Comm comm) {
    int data = 0, count = 1, peer = 0, tag = 0, code, *buffer = &data;
    MPI_Datatype type = MPI_INT, uncommitted;
    MPI_Request request;
    MPI_Type_vector(1, 1, 1, MPI_INT, &uncommitted);
    int which = below(7), call = below(4);
    if (which == 0) count = -1 - below(9);
    if (which == 1) peer = below(2) ? size + below(9) : -9 - below(9);
    if (which == 2) tag = -9 - below(9);
    if (which == 3) type = MPI_DATATYPE_NULL;
    if (which == 4) type = uncommitted;
    if (which == 5) buffer = NULL;
    if (which == 6) comm = MPI_COMM_NULL;
    if (call == 0) code = MPI_Ssend(buffer, count, type, peer, tag, comm);
    else if (call == 1) code = MPI_Recv(buffer, count, type, peer, tag, comm, MPI_STATUS_IGNORE);
    else if (call == 2) code = MPI_Isend_c(buffer, count, type, peer, tag, comm, &request);
    else code = MPI_Recv_init(buffer, count, type, peer, tag, comm, &request);
    observe("mistake %d in call %d: class %d\n", which, call, class_of(code));
    MPI_Type_free(&uncommitted);
}

int main(int argc, char **argv) {
    static char version[MPI_MAX_LIBRARY_VERSION_STRING], room[1 << 25];
    MPI_Comm comms[2] = {WORLD};
    void *detached;
    int n;
    state = argc > 1 ? strtoull(argv[1], NULL, 10) : 0;
    start(below(2) ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN),
        MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &comms[1]);
    MPI_Buffer_attach(room, sizeof room);
    for (int round = 0; round < ROUNDS; round++) {
        observe("rank %d, round %d\n", rank, round);
        traffic(comms[below(2)]), mistake(comms[below(2)]);
    }
    MPI_Buffer_detach(&detached, &n);
    MPI_Get_library_version(version, &n);
    if (rank) MPI_Send(log_text, logged + 1, MPI_CHAR, 0, 0, WORLD);
    else printf("%.8s\n%s", version, log_text);
    for (int from = 1; rank == 0 && from < size; from++)
        MPI_Recv(log_text, LOG_BYTES, MPI_CHAR, from, 0, WORLD, MPI_STATUS_IGNORE),
            fputs(log_text, stdout);
    return MPI_Finalize();
}
