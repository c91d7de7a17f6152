export function writeKeyPrompt(purpose: string, onAccepted: () => unknown): HTMLElement;
