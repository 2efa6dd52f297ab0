// The chat tab's state, which the browser owns. The server receives the whole conversation with each request, so a
// late update, a lost connection or another tab cannot change what the page shows or what the model reads.
//
// A draft is {text, files}. A turn is a draft with {answer, reasoning, isCutShort, drawing}.
// Each handler returns the values of [chatbot, message box, request].
(storageKey) => {
  const UNREACHABLE_NOTICE = "The server is unreachable. Your message is kept: send it again when the demo is running.";
  const stored = JSON.parse(sessionStorage.getItem(storageKey)) ?? {};
  let turns = stored.turns ?? [];
  let savedDraft = stored.draft ?? createDraft();
  let requestId = 0;
  let isGenerating = false;

  function createDraft() {
    return { text: "", files: [] };
  }

  function mergeDrafts(first, second) {
    return {
      text: [first.text, second?.text].filter(Boolean).join("\n"),
      files: [...first.files, ...(second?.files ?? [])],
    };
  }

  // Gradio reads a message as HTML even without Markdown.
  function escapeHtml(text) {
    const element = document.createElement("span");
    element.textContent = text;
    return element.innerHTML;
  }

  function createTextMessage(role, text, metadata = null) {
    return { role, metadata, content: [{ type: "text", text: escapeHtml(text) }] };
  }

  function createFileMessage(role, file, altText) {
    const url = `${window.gradio_config.root}/gradio_api/file=${encodeURIComponent(file.path)}`;
    return { role, metadata: null, content: [{ type: "file", file: { ...file, url }, alt_text: altText }] };
  }

  function renderTurn(turn, isPending) {
    const messages = turn.files.map((file) => createFileMessage("user", file, file.orig_name));
    if (turn.text) messages.push(createTextMessage("user", turn.text));
    if (turn.reasoning) messages.push(createTextMessage("assistant", turn.reasoning, { title: "Reasoning" }));
    if (isPending && !turn.answer) {
      messages.push(createTextMessage("assistant", "", { title: "Generating", status: "pending" }));
    } else {
      messages.push(createTextMessage("assistant", turn.answer));
    }
    if (turn.isCutShort) messages.push(createTextMessage("assistant", "", { title: "Cut short at the token limit" }));
    if (turn.drawing) {
      const file = { path: turn.drawing, mime_type: "image/png" };
      messages.push(createFileMessage("assistant", file, "The image with the answer's boxes"));
    }
    return messages;
  }

  // An unanswered question is stored as part of the draft, so that a reload returns it to the message box.
  function saveState() {
    const isUnanswered = isGenerating && !turns.at(-1).answer;
    const state = isUnanswered
      ? { turns: turns.slice(0, -1), draft: mergeDrafts(turns.at(-1), savedDraft) }
      : { turns, draft: savedDraft };
    sessionStorage.setItem(storageKey, JSON.stringify(state));
  }

  function showNotice(text) {
    document.getElementById("notice").textContent = text;
  }

  // The message box keeps its value unless `draft` is given, since the user may be typing.
  function renderOutputs({ draft, request } = {}) {
    const boxUpdate = { __type__: "update", stop_btn: isGenerating };
    if (draft) boxUpdate.value = savedDraft = draft;
    saveState();
    const messages = turns.flatMap((turn, index) => renderTurn(turn, isGenerating && index === turns.length - 1));
    return [messages, boxUpdate, request ? JSON.stringify(request) : { __type__: "update" }];
  }

  function skipOutputs() {
    return [{ __type__: "update" }, { __type__: "update" }, { __type__: "update" }];
  }

  function startTurn({ text, files }) {
    turns.push({ text: text ?? "", files, answer: "", reasoning: "" });
    requestId += 1;
    isGenerating = true;
    showNotice("");
  }

  // A request without turns makes the server abort the earlier ones.
  function abortRequest() {
    const wasGenerating = isGenerating;
    requestId += 1;
    isGenerating = false;
    showNotice("");
    return wasGenerating ? { id: requestId, turns: [] } : undefined;
  }

  function undoTurn(draft) {
    const request = abortRequest();
    return renderOutputs({ draft: mergeDrafts(turns.pop() ?? createDraft(), draft), request });
  }

  // After a failed request Gradio ignores all events until it reloads the page, so the connection is tested first.
  async function isServerReachable() {
    try {
      return (await fetch(`${window.gradio_config.root}/gradio_api/app_id`, { cache: "no-store" })).ok;
    } catch {
      return false;
    }
  }

  // Gradio's own events stop when the connection is lost, and the user may go on typing.
  window.addEventListener("pagehide", () => {
    savedDraft = { ...savedDraft, text: document.querySelector("#message textarea")?.value ?? savedDraft.text };
    saveState();
  });

  let sentRequestId = 0;
  window.pixelvlChat = {
    saveDraft(draft) {
      savedDraft = draft ?? createDraft();
    },

    submit(draft) {
      if (isGenerating) {
        showNotice("Your message is kept. Send it when this answer has finished, or press Stop.");
        return skipOutputs();
      }
      if (!draft?.text?.trim() && !draft?.files.length) {
        showNotice("The message is empty. Type a question, or attach an image or a video.");
        return skipOutputs();
      }
      startTurn(draft);
      return renderOutputs({ draft: createDraft() });
    },

    submitExample(example) {
      if (!isGenerating) startTurn(JSON.parse(example));
      return renderOutputs();
    },

    retry() {
      if (turns.length) startTurn(turns.pop());
      return renderOutputs();
    },

    // Runs after each of the three handlers above.
    async send() {
      if (!isGenerating || sentRequestId === requestId) return skipOutputs();
      const id = (sentRequestId = requestId);
      const isReachable = await isServerReachable();
      if (id !== requestId) return skipOutputs();
      if (!isReachable) {
        isGenerating = false;
        showNotice(UNREACHABLE_NOTICE);
        return renderOutputs({ draft: mergeDrafts(turns.pop(), savedDraft) });
      }
      const requestTurns = turns.map(({ text, files, answer }) => ({
        text,
        answer,
        files: files.map((file) => file.path),
      }));
      return renderOutputs({ request: { id, turns: requestTurns } });
    },

    receive(response, draft) {
      const { id, status, ...result } = JSON.parse(response);
      if (id !== requestId || !isGenerating) return skipOutputs();
      if (status === "failed") {
        isGenerating = false;
        return undoTurn(draft);
      }
      Object.assign(turns.at(-1), result);
      if (status === "finished") {
        isGenerating = false;
        showNotice("");
      }
      return renderOutputs();
    },

    stop(draft) {
      if (isGenerating && !turns.at(-1).answer) return undoTurn(draft);
      return renderOutputs({ request: abortRequest() });
    },

    undo: undoTurn,

    clear() {
      turns = [];
      return renderOutputs({ request: abortRequest() });
    },
  };
  return renderOutputs({ draft: savedDraft });
}
