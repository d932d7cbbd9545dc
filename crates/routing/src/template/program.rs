//! The engine's instructions for a template, with our calls put in between them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, PoisonError},
};

use minijinja::{
    AutoEscape, Environment, Error, Value,
    machinery::{self, CodeGenerator, Instruction, Instructions},
    syntax::SyntaxConfig,
};

use super::{
    filters,
    limits::{LARGEST_VALUE, allocate_value, within_budget},
    operators::Hook,
    undefined::{self, NOTE_LOOKUP},
};

/// Whether a source is text with tags in it, or one bare expression.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Template,
    Expression,
}

/// The engine caches its first filters by a number, and this number asks it not to.
const UNCACHED: u8 = u8::MAX;
const CACHED_FILTERS: usize = 50;

pub(super) struct Program {
    instructions: Instructions<'static>,
    /// The same, with a call after each lookup.
    noting_lookups: Instructions<'static>,
}

impl Program {
    pub(super) fn new(source: &str, syntax: Syntax) -> Result<Self, Error> {
        let source = intern(source);
        let mut generator = CodeGenerator::new("template", source);
        match syntax {
            Syntax::Template => {
                generator.compile_stmt(&machinery::parse(
                    source,
                    "template",
                    SyntaxConfig::default(),
                )?);
            }
            Syntax::Expression => generator.compile_expr(&machinery::parse_expr(source)?),
        }
        let (compiled, _) = generator.finish();
        let original: Vec<_> = (0..)
            .map_while(|address| compiled.get(address).cloned())
            .collect();
        let assemble = |lookups| {
            let mut instructions = Instructions::new("template", source);
            for instruction in with_hooks(original.clone(), &lookups) {
                instructions.add(instruction);
            }
            instructions
        };
        Ok(Self {
            instructions: assemble(BTreeMap::new()),
            noting_lookups: assemble(undefined::lookups(&original)),
        })
    }

    /// The last lookup that finds nothing, as the template spells it.
    pub(super) fn last_undefined(
        &self,
        environment: &Environment<'_>,
        context: &Value,
    ) -> Option<String> {
        undefined::last_during(|| {
            let _ = evaluate(
                &self.noting_lookups,
                environment,
                context,
                &mut String::new(),
            );
        })
    }

    pub(super) fn render(
        &self,
        environment: &Environment<'_>,
        context: &Value,
    ) -> Result<String, Error> {
        let mut text = String::new();
        evaluate(&self.instructions, environment, context, &mut text)?;
        if text.len() > LARGEST_VALUE {
            within_budget(allocate_value(text.len()))?;
        }
        Ok(text)
    }

    pub(super) fn is_true(
        &self,
        environment: &Environment<'_>,
        context: &Value,
    ) -> Result<bool, Error> {
        let result = evaluate(&self.instructions, environment, context, &mut String::new())?;
        Ok(result.is_some_and(|value| value.is_true()))
    }
}

fn evaluate(
    instructions: &Instructions<'static>,
    environment: &Environment<'_>,
    context: &Value,
    text: &mut String,
) -> Result<Option<Value>, Error> {
    let blocks = BTreeMap::new();
    let mut output = machinery::make_string_output(text);
    let (result, _) = machinery::eval(
        environment,
        instructions,
        context.clone(),
        &blocks,
        &mut output,
        AutoEscape::None,
    )?;
    Ok(result)
}

/// Instructions borrow their source, so each distinct source is kept until the process ends.
fn intern(source: &str) -> &'static str {
    static SOURCES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut sources = SOURCES.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = sources
        .get(source)
        .copied()
        .unwrap_or_else(|| source.to_owned().leak());
    sources.insert(kept);
    kept
}

fn with_hooks(
    mut original: Vec<Instruction<'static>>,
    lookups: &BTreeMap<u32, String>,
) -> Vec<Instruction<'static>> {
    let targets: BTreeSet<u32> = original
        .iter_mut()
        .filter_map(jump_target)
        .map(|target| *target)
        .collect();
    let has_loop = original
        .iter()
        .any(|instruction| matches!(instruction, Instruction::PushLoop(_)));
    let mut hooked = Vec::new();
    let mut new_addresses = Vec::new();
    for (address, instruction) in (0..).zip(original) {
        // A constant needs no hook, so in `a < 5` the call for `a` goes before the constant.
        let follows_constant = !targets.contains(&address)
            && matches!(hooked.last(), Some(Instruction::LoadConst(_)))
            && is_comparison_or_arithmetic(&instruction);
        if follows_constant {
            hooked.insert(hooked.len() - 1, call(Hook::Operand));
        }
        new_addresses.push(hooked.len() as u32);
        match instruction {
            _ if follows_constant => hooked.push(instruction),
            // The formatter charges for what it prints, which raw text would bypass on each turn of a loop.
            Instruction::EmitRaw(text) if has_loop => {
                hooked.extend([Instruction::LoadConst(text.into()), Instruction::Emit]);
            }
            _ => push_with_hooks(&mut hooked, instruction),
        }
        if let Some(lookup) = lookups.get(&address) {
            hooked.push(Instruction::LoadConst(lookup.into()));
            hooked.push(Instruction::ApplyFilter(NOTE_LOOKUP, Some(2), UNCACHED));
        }
    }
    new_addresses.push(hooked.len() as u32);
    for target in hooked.iter_mut().filter_map(jump_target) {
        *target = new_addresses[*target as usize];
    }
    number_filters(&mut hooked);
    hooked
}

fn push_with_hooks(hooked: &mut Vec<Instruction<'static>>, instruction: Instruction<'static>) {
    use Instruction::*;
    match instruction {
        _ if is_comparison_or_arithmetic(&instruction) => {
            hooked.extend([
                call(Hook::Operand),
                Swap,
                call(Hook::Operand),
                Swap,
                instruction,
            ]);
        }
        Neg => hooked.extend([call(Hook::Operand), Neg]),
        GetItem => hooked.extend([call(Hook::Index), UnpackList(2), GetItem]),
        Add => hooked.extend([call(Hook::Add), UnpackList(2), Add]),
        Mul => hooked.extend([call(Hook::Multiply), UnpackList(2), Mul]),
        StringConcat => {
            hooked.extend([call(Hook::Text), Swap, call(Hook::Text), Swap, StringConcat])
        }
        Slice => hooked.extend([call(Hook::Slice), UnpackList(4), Slice, call(Hook::Made)]),
        UnpackLists(count) => {
            hooked.extend([BuildList(Some(count)), call(Hook::Spread), UnpackLists(1)]);
        }
        BuildMap(_) => hooked.extend([instruction, call(Hook::Keys)]),
        // The number of arguments is on the stack if a list was spread into them.
        CallMethod("cycle", None) => hooked.extend([call(Hook::Cycle), instruction]),
        CallMethod("cycle", Some(count)) => {
            hooked.extend([
                LoadConst(count.into()),
                call(Hook::Cycle),
                DiscardTop,
                instruction,
            ]);
        }
        SetAttr(_) => hooked.extend([Swap, call(Hook::Store), Swap, instruction]),
        ApplyFilter(name, count, _) => {
            hooked.push(ApplyFilter(filters::hooked_filter(name), count, UNCACHED))
        }
        PerformTest(name, count, number) => {
            hooked.push(PerformTest(filters::hooked_test(name), count, number))
        }
        _ => hooked.push(instruction),
    }
}

/// Whether it takes two values, and makes nothing larger than a number.
fn is_comparison_or_arithmetic(instruction: &Instruction<'_>) -> bool {
    use Instruction::*;
    matches!(
        instruction,
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) | Sub | Div | IntDiv | Rem | Pow
    )
}

fn call(hook: Hook) -> Instruction<'static> {
    Instruction::ApplyFilter(hook.name(), Some(hook.arguments()), UNCACHED)
}

fn jump_target<'a>(instruction: &'a mut Instruction<'_>) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Iterate(target) | Jump(target) | JumpIfFalse(target) => Some(target),
        JumpIfFalseOrPop(target) | JumpIfTrueOrPop(target) => Some(target),
        _ => None,
    }
}

fn number_filters(instructions: &mut [Instruction<'static>]) {
    let mut numbers = BTreeMap::new();
    for instruction in instructions {
        if let Instruction::ApplyFilter(name, _, number) = instruction {
            let next = if numbers.len() < CACHED_FILTERS {
                numbers.len() as u8
            } else {
                UNCACHED
            };
            *number = *numbers.entry(*name).or_insert(next);
        }
    }
}
