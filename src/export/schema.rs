//! The JSON in a `.pt2` archive, as far as it is read. PyTorch defines it in
//! `_export/serde/schema.py`.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

/// The major version. Minor ones only add.
pub const VERSION: u32 = 8;

#[derive(Deserialize)]
pub struct Versioned {
    pub schema_version: Version,
}

#[derive(Deserialize)]
pub struct Version {
    pub major: u32,
}

#[derive(Deserialize)]
pub struct ExportedProgram {
    pub graph_module: GraphModule,
    pub schema_version: Version,
    pub range_constraints: std::collections::BTreeMap<String, Range>,
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Deserialize)]
pub struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
}

#[derive(Deserialize)]
pub struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub struct CallSignature {
    /// A [`Tree`] as JSON, as is `out_spec`.
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

/// How tensors were nested in tuples, dicts and dataclasses.
#[derive(Deserialize)]
pub struct Tree {
    #[serde(rename = "type")]
    pub container: Option<String>,
    /// The keys, if there are any, as JSON in a string.
    pub context: serde_json::Value,
    pub children_spec: Vec<Tree>,
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    UserInput {
        arg: Argument,
    },
    Parameter {
        arg: Named,
        parameter_name: String,
    },
    Buffer {
        arg: Named,
        buffer_name: String,
        persistent: bool,
    },
    TensorConstant {
        arg: Named,
        tensor_constant_name: String,
    },
    ConstantInput(IgnoredAny),
    #[serde(alias = "token")]
    CustomObj(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    #[serde(alias = "loss_output")]
    UserOutput {
        arg: Argument,
    },
    UserInputMutation(IgnoredAny),
    #[serde(alias = "parameter_mutation", alias = "token")]
    #[serde(alias = "gradient_to_parameter", alias = "gradient_to_user_input")]
    BufferMutation(IgnoredAny),
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
    pub sym_int_values: HashMap<String, SymInt>,
    pub sym_bool_values: HashMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: NodeMetadata,
}

#[derive(Deserialize)]
pub struct NodeMetadata {
    #[serde(default)]
    pub nn_module_stack: String,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_string")]
    Text(String),
    #[serde(rename = "as_scalar_type")]
    ScalarType(u32),
    /// A number that an earlier node computed.
    #[serde(rename = "as_name")]
    Symbolic(String),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool")]
    #[serde(alias = "as_optional_tensor")]
    Either(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    #[serde(alias = "as_optional_tensors")]
    List(Vec<Argument>),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    /// What changes no value, or what only unsupported ops take.
    #[serde(rename = "as_device", alias = "as_layout", alias = "as_memory_format")]
    #[serde(alias = "as_bools", alias = "as_strings", alias = "as_custom_obj")]
    #[serde(alias = "as_operator", alias = "as_complex", alias = "as_nested_tensors")]
    #[serde(alias = "as_int_lists", alias = "as_float_lists", alias = "as_string_to_argument")]
    Other(IgnoredAny),
}

impl Argument {
    /// What is inside a choice, such as that between a tensor and `None`.
    pub fn chosen(&self) -> &Self {
        match self {
            Self::Either(inner) => inner.chosen(),
            other => other,
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
pub enum Float {
    Infinity,
    #[serde(rename = "-Infinity")]
    NegativeInfinity,
    NaN,
    #[serde(untagged)]
    Finite(f64),
}

impl From<Float> for f64 {
    fn from(float: Float) -> Self {
        match float {
            Float::Infinity => Self::INFINITY,
            Float::NegativeInfinity => Self::NEG_INFINITY,
            Float::NaN => Self::NAN,
            Float::Finite(value) => value,
        }
    }
}

#[derive(Deserialize)]
pub struct TensorMeta {
    pub dtype: u32,
    pub sizes: Vec<SymInt>,
    pub strides: Vec<SymInt>,
    pub storage_offset: SymInt,
}

impl TensorMeta {
    /// Whether the tensor was row-major without gaps when it was exported.
    pub fn is_contiguous(&self) -> bool {
        let mut dense = Some(1_i64);
        self.sizes.iter().zip(&self.strides).rev().all(|(size, stride)| {
            let fits = size.example() == Some(1) || stride.example() == dense;
            dense = dense.zip(size.example()).map(|(dense, size)| dense.saturating_mul(size));
            fits
        })
    }
}

#[derive(Deserialize)]
pub enum SymInt {
    #[serde(rename = "as_int")]
    Fixed(i64),
    #[serde(rename = "as_expr")]
    Formula { expr_str: String, hint: Option<Box<SymInt>> },
}

impl SymInt {
    /// The value for the inputs that the export saw.
    pub fn example(&self) -> Option<i64> {
        match self {
            Self::Fixed(value) => Some(*value),
            Self::Formula { hint, .. } => hint.as_ref()?.example(),
        }
    }
}

#[derive(Default, Deserialize)]
pub struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
