/* Preloaded, it limits the TCP connections between two ranks. SLOW_LINK is "RANK RANK BYTES_PER_S FOLDER".
   Each of the two leaves its ends of a connection in the folder, so the other can tell who is across. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t writev(int socket, const struct iovec *parts, int count) {
    static ssize_t (*real)(int, const struct iovec *, int);
    if (!real) real = dlsym(RTLD_NEXT, "writev");
    const char *setting = getenv("SLOW_LINK"), *rank = getenv("RANK");
    int a, b, is_slow = 0;
    double rate;
    char folder[900], path[1000];
    struct sockaddr_in6 own, peer; /* the port lies at the same place in an IPv4 address */
    socklen_t own_size = sizeof own, peer_size = sizeof peer;
    if (setting && rank && sscanf(setting, "%d %d %lf %899[^\n]", &a, &b, &rate, folder) == 4 &&
        (atoi(rank) == a || atoi(rank) == b) && !getsockname(socket, (struct sockaddr *)&own, &own_size) &&
        !getpeername(socket, (struct sockaddr *)&peer, &peer_size)) {
        snprintf(path, sizeof path, "%s/%d-%d", folder, own.sin6_port, peer.sin6_port);
        close(open(path, O_CREAT | O_WRONLY, 0600));
        snprintf(path, sizeof path, "%s/%d-%d", folder, peer.sin6_port, own.sin6_port);
        is_slow = !access(path, F_OK);
    }
    ssize_t written = real(socket, parts, count);
    if (is_slow && written > 4096) usleep(1e6 * written / rate);
    return written;
}
