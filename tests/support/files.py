"""Steps that read, write and edit files under /app."""

from tests.support.histories import call, calls, result
from tests.support.notes import tool


def text_about(name, num_lines=8):
    return "".join(f"the {name} module has a sentence that ends with {'x' * size}!\n" for size in range(num_lines))


def write(name, content, tool_name="Write"):
    path = f"/app/{name}.py"
    return tool(
        f"w{name}{len(content)}", tool_name, f"File created successfully at: {path}", file_path=path, content=content
    )


def edit(name, old, new, output="The file has been updated."):
    return tool(f"e{len(old)}{new}", "Edit", output, file_path=f"/app/{name}.py", old_string=old, new_string=new)


def read(name, content):
    return tool(f"r{name}", "Read", content, file_path=f"/app/{name}.py")


def run(command, output="", exit_code=0):
    call_id = f"{command}{exit_code}"
    return [calls(call(call_id, command)), result(call_id, output) | {"exit_code": exit_code}]
