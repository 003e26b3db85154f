URL = "http://127.0.0.1:9/never-called"
BROKER = "redis://:hunter2@127.0.0.1:9/0"


def everything(listing, **filters):
    """Follow the cursors to the end."""
    items, cursor = [], None
    while True:
        page = listing(cursor=cursor, **filters)
        items += page.items
        if (cursor := page.next_cursor) is None:
            return items


def only(page):
    (item,) = page
    return item
