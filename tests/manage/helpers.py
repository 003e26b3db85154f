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


def staffs_name(admin, name):
    """Return what the staff call the endpoint that the customer added as `name`."""
    names = (one.name for one in admin.endpoints.list())
    return only(one for one in names if one.rpartition("-")[0] == name)
