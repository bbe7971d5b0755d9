"""Requests whose answers repeat much of their prompts, and others whose answers do not."""

_TEXTS = [
    "The harbour office opens at six, an hour before the first ferry leaves for the islands. Tickets are sold at the "
    "window until ten minutes before departure, and bicycles travel free on weekdays. In winter the crossing takes "
    "longer, because the boat keeps to the sheltered channel behind the lighthouse. Passengers who miss the last "
    "return can stay at the inn beside the pier, which keeps two rooms for that purpose. Dogs must be on a lead on "
    "deck, and may not enter the cafe. Lost property is held for a month, and then given to the school's spring fair.",
    "Our team moved the billing service to a new database last week. The migration ran overnight and finished without "
    "errors, although the final check took twice as long as we had planned. Customers saw a maintenance page for about "
    "forty minutes. Since then, invoices load faster and the nightly report no longer times out. Two small problems "
    "remain: old receipts show the wrong time zone, and the search box ignores accents. Maria will fix the first on "
    "Monday, and we will discuss the second at the next planning meeting.",
]
_CODE = [
    """def summarize(orders, discount):
    total = 0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order["customer"].startswith("staff"):
            price = price * (1 - discount)
        total = total + price
        if largest is None or price > largest:
            largest = price
    average = total / len(orders) if orders else 0
    return {"total": total, "largest": largest, "average": average}""",
    """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("the count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"there is not enough {name}")
        self.items[name] -= count""",
]

COPIES = [
    *(f"Repeat the following text word for word.\n\n{text}" for text in _TEXTS),
    *(f"Repeat the following code exactly.\n\n```python\n{code}\n```" for code in _CODE),
]
EDITS = [
    "Correct the spelling in this text.\n\n" + _TEXTS[0].replace("before", "befor").replace("purpose", "purpos"),
    "Correct the spelling in this text.\n\n" + _TEXTS[1].replace("planned", "planed").replace("about", "abuot"),
    f"Rewrite this function with `total` renamed to `amount`.\n\n```python\n{_CODE[0]}\n```",
    f"Rewrite this class with type hints.\n\n```python\n{_CODE[1]}\n```",
]
OTHERS = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Give me advice for my first job interview.",
    "Describe a market in Marrakesh at dusk.",
    "What caused the French Revolution?",
    "How do I bake bread?",
    "Write a letter to a friend who has moved abroad.",
    "Compare cats and dogs as pets.",
]
