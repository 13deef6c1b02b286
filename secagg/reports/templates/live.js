// Asks for the page again, and swaps only the parts that changed, so that a selection lasts.
async function refresh() {
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of document.querySelectorAll("main > [id]")) {
      const next = fresh.getElementById(part.id);
      if (!part.isEqualNode(next)) part.replaceWith(next);
    }
    document.title = fresh.title;
  } catch {
    document.getElementById("lost").hidden = false;
  }
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, 1500);
}

setTimeout(keepRefreshing, 1500);
