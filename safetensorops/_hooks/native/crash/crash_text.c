/* One line of JSON in a static buffer, without stdio. */
#include "crash.h"

#ifndef _WIN32

#include <fcntl.h>

enum { ROOM = 1024 * 1024, MOST_CHARACTERS = 500 };

static char line[ROOM + sizeof "}\n"];
static size_t length;

size_t text_length(void)
{
    return length;
}

void text_cut(size_t new_length)
{
    length = new_length;
}

bool text_is_full(void)
{
    return length == ROOM;
}

static void add_character(char character)
{
    if (length < ROOM) {
        line[length++] = character;
    }
}

void text_add(const char *json)
{
    while (*json != '\0') {
        add_character(*json++);
    }
}

void text_add_item(const char *json)
{
    if (line[length - 1] != '[' && line[length - 1] != '{') {
        text_add(", ");
    }
    text_add(json);
}

static void add_digits(uint64_t number, unsigned base, int least_digits)
{
    if (number >= base || least_digits > 1) {
        add_digits(number / base, base, least_digits - 1);
    }
    add_character("0123456789abcdef"[number % base]);
}

void text_add_integer(int64_t number, int least_digits)
{
    text_add(number < 0 ? "-" : "");
    add_digits(number < 0 ? -(uint64_t)number : (uint64_t)number, 10, least_digits);
}

static void add_code_point(uint32_t point)
{
    if (point > 0xFFFF) {
        add_code_point(0xD800 | ((point - 0x10000) >> 10 & 0x3FF));
        add_code_point(0xDC00 | (point & 0x3FF));
    } else if (point < ' ' || point > '~' || point == '"' || point == '\\') {
        text_add("\\u");
        add_digits(point, 16, 4);
    } else {
        add_character((char)point);
    }
}

void text_add_bytes(const char *utf8)
{
    const unsigned char *next = (const unsigned char *)utf8;
    for (int count = 0; *next != '\0' && count < MOST_CHARACTERS; count++) {
        uint32_t point = *next++;
        int following = (point >= 0xC0) + (point >= 0xE0) + (point >= 0xF0);
        point &= following > 0 ? 0x3F >> following : 0xFF;
        for (; following > 0 && (*next & 0xC0) == 0x80; following--) {
            point = point << 6 | (*next++ & 0x3F);
        }
        add_code_point(following > 0 ? 0xFFFD : point);
    }
}

void text_add_str(PyObject *text)
{
    Py_ssize_t count = PyUnicode_Check(text) ? PyUnicode_GET_LENGTH(text) : 0;
    for (Py_ssize_t i = 0; i < count && i < MOST_CHARACTERS; i++) {
        add_code_point(PyUnicode_READ_CHAR(text, i));
    }
}

void text_add_field(const char *name, const char *utf8)
{
    text_add_item("\"");
    text_add(name);
    text_add("\": \"");
    text_add_bytes(utf8);
    text_add("\"");
}

static int days_in_month(int year, int month)
{
    bool is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    return month == 2 ? 28 + is_leap : month == 4 || month == 6 || month == 9 || month == 11 ? 30 : 31;
}

static void add_part(int64_t number, const char *then)
{
    text_add_integer(number, 2);
    text_add(then);
}

/* gmtime takes a lock. */
void text_add_times(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int year = 1970, month = 1;
    int64_t days = now.tv_sec / 86400;
    while (days >= days_in_month(year, month)) {
        days -= days_in_month(year, month);
        year += month == 12;
        month = month % 12 + 1;
    }
    text_add_item("\"time\": \"");
    add_part(year, "-");
    add_part(month, "-");
    add_part(days + 1, "T");
    add_part(now.tv_sec / 3600 % 24, ":");
    add_part(now.tv_sec / 60 % 60, ":");
    add_part(now.tv_sec % 60, "Z\", \"timestamp\": ");
    add_part(now.tv_sec, ".");
    text_add_integer(now.tv_nsec / 1000, 6);
}

static void write_all(int file, const char *data, size_t count)
{
    for (ssize_t written; count > 0 && (written = write(file, data, count)) > 0; count -= (size_t)written) {
        data += written;
    }
}

void text_append_to(const char *path, int flags)
{
    int file = open(path, O_RDWR | O_APPEND | O_CLOEXEC | flags, 0666);
    if (file < 0) {
        return;
    }
    char last;
    if (lseek(file, -1, SEEK_END) >= 0 && read(file, &last, 1) == 1 && last != '\n') { /* a write was cut short */
        write_all(file, "\n", 1);
    }
    memcpy(line + length, "}\n", 2);
    write_all(file, line, length + 2);
    close(file);
}

#endif
